"""Imports run one way, as docs/architecture.md says."""

import ast

from harness import ROOT

LAYERS = [
    ["__main__"],
    ["commands"],
    ["report"],
    ["comparison"],
    ["training"],
    ["bert", "data", "exchange", "diloco"],
    ["losses"],
    ["teams", "sharding", "products", "recipes"],
    ["flags", "files", "collectives", "network", "transfer"],
    ["storage"],
    ["errors", "host", "seeds"],
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("codistill."):
            yield node.module.split(".")[1]


def test_each_package_imports_only_from_those_below_it():
    for path in (ROOT / "codistill").rglob("*.py"):
        own = path.relative_to(ROOT / "codistill").parts[0].removesuffix(".py")
        for other in set(imports(path)) - {own} if own != "__init__" else ():
            assert DEPTHS[other] > DEPTHS[own], f"{path} imports {other}"
