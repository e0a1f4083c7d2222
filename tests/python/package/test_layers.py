"""The rules that keep the Python package in order. docs/architecture.md explains them."""

import ast
import graphlib
from pathlib import Path

import pytest

import hostadam

PACKAGE = Path(hostadam.__file__).parent
LAYERS = ["_core", "_features", "_host", "_torch", "_options", "_config", "_placement", "_state"]
LAYERS += ["_gradients", "_weights", "_step", "_optim", "_advice", "_frameworks", "_cli"]
# Advice, framework code and commands reach these only through `attach`.
BEHIND_THE_DOOR = {"_state", "_gradients", "_weights", "_step"}
OPEN_TO_ALL = {"_state.schema"}
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
CORE = [name for name in SOURCES if name.split(".")[0] in LAYERS[:-2] and name[:6] != "_torch"]
# These fields of other objects are meant to be assigned.
ASSIGNABLE = {"grad", "data", "atexit", "__class__", "__signature__", "__doc__"}


def imports(name):
    for node in ast.walk(SOURCES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(name):
    for imported in imports(name):
        if imported.startswith("hostadam."):
            module = imported.removeprefix("hostadam.")
            yield module if module in SOURCES or "." not in module else module.rpartition(".")[0]


def is_own(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def test_there_is_no_import_cycle():
    graph = {name: set(own_imports(name)) for name in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 40


def test_imports_point_down_and_frameworks_use_the_door():
    for name in SOURCES:
        if (layer := name.split(".")[0]) not in LAYERS:
            continue
        for module in set(own_imports(name)) - OPEN_TO_ALL:
            below = module.split(".")[0]
            assert below in LAYERS[: LAYERS.index(layer) + 1], (name, module)
            assert layer not in LAYERS[-3:] or below not in BEHIND_THE_DOOR, (name, module)


def test_the_product_uses_no_mock_and_reaches_the_runner_only_from_its_classes():
    for name, tree in SOURCES.items():
        assert not any(module.startswith("unittest") for module in imports(name)), name
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert "_runner" not in attributes or name.startswith("_optim."), name


@pytest.mark.parametrize("name", sorted(CORE))
def test_no_private_name_is_used_and_no_field_is_set_outside_its_owner(name):
    assert not [module for module in imports(name) if module[:5] == "torch" and "._" in module]
    for node in ast.walk(SOURCES[name]):
        if isinstance(node, ast.Attribute) and not is_own(node.value):
            is_private = node.attr.startswith("_") and not node.attr.endswith("__")
            allowed = (
                "_replace",
                "_asdict",
                "_runner" * name.startswith(("_optim.attach", "_optim.registry")),
            )
            assert not is_private or node.attr in allowed, ast.unparse(node)
            assert isinstance(node.ctx, ast.Load) or node.attr in ASSIGNABLE, ast.unparse(node)


def test_each_class_has_a_docstring_that_begins_with_what_it_is():
    for name, tree in SOURCES.items():
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
            first = (ast.get_docstring(node) or "?").split()[0]
            assert first in ("A", "An", "The", "One"), (name, node.name)
