"""English that ships with Python, for trying the trainer without a download."""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from codistill.data.text.sentences import split_sentences

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data"}
_DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_WORD = re.compile(r"""["(*]?[A-Za-z][a-z'’-]*["*).,;:]*""")


def sample_documents() -> Iterator[list[str]]:
    """The sentences of each help topic, and of each standard-library module's docstrings."""
    seen: set[str] = set()
    for text in (*topics.values(), *_docstrings()):
        sentences = []
        for paragraph in re.split(r"\n\s*\n", text):
            for sentence in split_sentences(paragraph):
                if _is_prose(sentence) and sentence not in seen:
                    seen.add(sentence)
                    sentences.append(sentence)
        if len(sentences) > 1:
            yield sentences


def _is_prose(sentence: str) -> bool:
    words = sentence.split()
    plain = sum(bool(_WORD.fullmatch(word)) for word in words)
    return sentence.endswith(".") and 4 <= len(words) <= 60 and plain >= 0.8 * len(words)


def _docstrings() -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in sorted(root.iterdir()) if path.name not in _NOT_LIBRARY]
    for package in packages:
        for path in sorted(package.rglob("*.py")) if package.is_dir() else [package]:
            if path.suffix != ".py" or _NOT_LIBRARY & set(path.relative_to(root).parts):
                continue
            try:
                with warnings.catch_warnings(action="ignore"):
                    tree = ast.parse(path.read_bytes())
            except (SyntaxError, ValueError):
                continue
            nodes = (node for node in ast.walk(tree) if isinstance(node, _DOCUMENTED))
            yield "\n\n".join(filter(None, map(ast.get_docstring, nodes)))
