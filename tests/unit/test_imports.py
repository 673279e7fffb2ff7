"""Imports run one way: down this list between packages, and without cycles inside one."""

import ast
import graphlib
from importlib.util import resolve_name

import pytest
from harness import ROOT

import codistill

LAYERS = """
    __main__ api cli experiments job plan training spec config finetuning eval compat
    students checkpoint teacher codistillation sync comm metrics parallel optim models data losses
    ops distributed options storage errors
""".split()  # noqa: SIM905
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "codistill").rglob("*.py")
}


def imports(source, package):
    """Our modules that `source` imports, in any form and at any depth."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("import_module", "__import__")
        ):
            names = [each.value for each in node.args[:1] if isinstance(each, ast.Constant)]
        for name in names:
            if home := codistill._HOMES.get(name.removeprefix("codistill.")):
                name = f"codistill.{home}"
            name = name if name in MODULES else name.rpartition(".")[0]
            if name in MODULES and name != "codistill":
                yield name


GRAPH = {
    name: set(imports(path.read_text(), ".".join(path.relative_to(ROOT).parts[:-1])))
    for name, path in MODULES.items()
    if name != "codistill"
}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_each_package_imports_only_from_those_below_it():
    assert not [(own, other) for own in GRAPH for other in GRAPH[own] if layer(other) < layer(own)]


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(GRAPH)


def test_the_encoders_know_nothing_of_the_cluster():
    used = {other for own in GRAPH if own.startswith("codistill.models") for other in GRAPH[own]}
    assert not [name for name in used if name.startswith("codistill.distributed")]


@pytest.mark.parametrize(
    "source",
    [
        "import codistill.sync.diloco",
        "from codistill.sync import diloco",
        "from codistill.sync.diloco import DiLoCo",
        "from codistill import DiLoCo",
        "from ..sync import diloco",
        "def f():\n    from ..sync.diloco import DiLoCo",
        "importlib.import_module('codistill.sync.diloco')",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert list(imports(source, "codistill.options")) == ["codistill.sync.diloco"]
