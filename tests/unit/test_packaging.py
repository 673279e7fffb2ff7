"""pyproject.toml, the lock and the source agree. `.ci/install` tries the installs themselves."""

import ast
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
META = tomllib.loads((ROOT / "pyproject.toml").read_text())
BASE, EXTRAS = META["project"]["dependencies"], META["project"]["optional-dependencies"]
BUILD = META["build-system"]["requires"]
LOCK = (ROOT / "constraints.txt").read_text()
PINS = [Requirement(line) for line in LOCK.splitlines() if not line.startswith("#")]


def expanded(lines):
    for requirement in map(Requirement, lines):
        if requirement.name == "codistill":
            yield from expanded(line for extra in requirement.extras for line in EXTRAS[extra])
        else:
            yield requirement


def names(lines):
    return {canonicalize_name(requirement.name) for requirement in expanded(lines)}


def locked(name, python):
    return [
        Version(next(iter(pin.specifier)).version)
        for pin in PINS
        if pin.name == canonicalize_name(name)
        and (not pin.marker or pin.marker.evaluate({"python_full_version": python}))
    ]


def test_every_dependency_has_a_floor_and_a_ceiling_at_a_major_version():
    for requirement in expanded([*BASE, *BUILD, f"codistill[{','.join(EXTRAS)}]"]):
        bounds = {bound.operator: bound.version for bound in requirement.specifier}
        assert ">=" in bounds and bounds.get("<", "").isdigit(), requirement


@pytest.mark.parametrize("python", ["3.11.0", "3.12.0", "3.13.0", "3.14.0"])
def test_the_lock_satisfies_pyproject(python):
    for requirement in expanded([*BASE, *BUILD, *EXTRAS["dev"]]):
        versions = locked(requirement.name, python)
        assert len(versions) == 1 and versions[0] in requirement.specifier, (
            f"constraints.txt does not satisfy {requirement}; run .ci/lock"
        )


def test_the_lock_holds_exact_versions_and_no_addresses():
    assert all(re.fullmatch(r"==[\w.]+", str(pin.specifier)) and not pin.url for pin in PINS)
    assert "/" not in LOCK.replace(".ci/lock", "")


def test_all_is_every_extra_but_the_largest_and_the_tools():
    others = set(EXTRAS) - {"all", "dev", "ray", "tf"}
    assert names(EXTRAS["all"]) == names(line for extra in others for line in EXTRAS[extra])


def test_the_package_imports_only_what_it_declares():
    """This covers imports inside functions, which `.ci/install` may never reach."""
    imported = set()
    for path in (ROOT / "codistill").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    declared, providers = names([*BASE, *EXTRAS["all"]]), metadata.packages_distributions()
    undeclared = {
        module
        for module in imported - sys.stdlib_module_names - {"codistill"}
        if not declared & set(map(canonicalize_name, providers.get(module, [])))
    }
    assert undeclared <= {"ray", "tensorflow", "triton"}  # Triton comes with torch for GPUs.
