"""What the code imports, what pyproject.toml declares and what constraints.txt pins are the same things."""

import ast
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())
RUNTIME = [Requirement(each) for each in CONFIG["project"]["dependencies"]]
EXTRAS = [
    Requirement(each) for extra in CONFIG["project"]["optional-dependencies"].values() for each in extra
]
# Each comes with the other, at a version that the other fixes.
BROUGHT_BY = {"pydantic_core": "pydantic", "triton": "torch"}


def versions(text):
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    return {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pins}


PINS = versions((ROOT / "constraints.txt").read_text())


def product_imports(*, in_vllm=False):
    """The modules that are neither ours nor Python's, by their full names. `tercet_vllm` runs elsewhere."""
    for folder in CONFIG["tool"]["setuptools"]["packages"]["find"]["where"]:
        for path in (it for it in (ROOT / folder).rglob("*.py") if ("tercet_vllm" in it.parts) == in_vllm):
            for node in ast.walk(ast.parse(path.read_bytes())):
                match node:
                    case ast.Import(names):
                        modules = [each.name for each in names]
                    case ast.ImportFrom(module, level=0):
                        modules = [module]
                    case _:
                        continue
                for module in modules:
                    top = module.partition(".")[0]
                    if top not in sys.stdlib_module_names and not top.startswith("tercet"):
                        yield BROUGHT_BY.get(top, module)


def modules_of(name):
    """By its files, since several distributions can share a top-level package."""
    files = [file for file in distribution(name).files if file.suffix in (".py", ".so")]
    return {
        ".".join([*file.parts[:-1], file.name.partition(".")[0]]).removesuffix(".__init__") for file in files
    }


def test_the_product_imports_its_dependencies_and_nothing_else():
    imported = set(product_imports())
    provided = {name: modules_of(name) for name in [each.name for each in RUNTIME] + ["torch"]}
    assert imported.difference(*provided.values()) == set()
    assert [name for name, modules in provided.items() if not modules & imported] == []


def test_vllms_plugins_import_only_vllm_and_its_dependencies():
    imported = {module.partition(".")[0] for module in product_imports(in_vllm=True)}
    assert imported == {"vllm", "msgspec", "starlette", "uvicorn", "zmq"}


def test_the_pins_are_within_the_declared_ranges():
    """If not, run `make pins`."""
    for requirement in RUNTIME + EXTRAS:
        assert requirement.specifier.contains(PINS[canonicalize_name(requirement.name)]), requirement


def test_the_pins_cover_the_dependencies_of_dependencies():
    due, seen = [(each, "") for each in RUNTIME], set()
    while due:
        requirement, extra = due.pop()
        name = canonicalize_name(requirement.name)
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        if distribution(name).version != PINS[name]:
            pytest.skip(f"{name} is not installed at its pinned version, and may need other packages")
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                due += [(Requirement(each), extra) for each in distribution(name).requires or []]
    assert len(seen) > len(RUNTIME)


def test_the_pins_leave_cuda_to_pytorch():
    assert [name for name in PINS if name.startswith(("nvidia", "cuda"))] == []


def test_each_dependency_has_a_lowest_version_to_test():
    lowest = versions(
        subprocess.check_output([sys.executable, ROOT / "scripts/pins.py", "--lowest"], text=True)
    )
    for requirement in RUNTIME:
        assert f">={lowest[canonicalize_name(requirement.name)]}" in map(str, requirement.specifier)
