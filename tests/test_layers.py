"""The rules for imports. They are read from the source, so those in functions and under TYPE_CHECKING count too."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import git_agentsync
from git_agentsync.adapters import ADAPTERS

PACKAGE = git_agentsync.__name__
# Each may import from itself and from the lines before its own.
LAYERS = [
    ["errors"],
    ["util"],
    ["console"],
    ["core"],
    ["crypto"],
    ["git"],
    ["adapters"],
    ["state"],
    ["vault"],
    ["view"],
    ["sync"],
    ["work"],
    ["engine"],
    ["sessions"],
    ["install"],
    ["hook", "filter"],
    ["cli"],
    ["__main__"],
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
AGENTS = {"adapters." + target.partition(":")[0].partition(".")[0] for target in ADAPTERS.values()}


def read_imports():
    """Return, for each module, the modules of this package that it names. Names are relative to the package."""
    root = Path(git_agentsync.__file__).parent
    files = {".".join(path.relative_to(root).with_suffix("").parts): path for path in root.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for name, path in files.items() if name != "__init__"}
    imports = {module: set() for module in modules}
    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                choices = [[alias.name] for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                choices = [[f"{node.module}.{alias.name}", node.module] for alias in node.names]
            else:
                continue
            for names in choices:
                ours = [name.removeprefix(f"{PACKAGE}.") for name in names if name.startswith(f"{PACKAGE}.")]
                imports[module].update([name for name in ours if name in modules][:1])
    return imports


IMPORTS = read_imports()
EDGES = sorted((module, imported) for module, names in IMPORTS.items() for imported in names)


def top(module, levels=1):
    return ".".join(module.split(".")[:levels])


def test_imports_are_found_and_every_package_has_a_layer():
    assert ("crypto.keyfile", "crypto.kdf") in EDGES
    assert {top(module) for module in IMPORTS} <= RANK.keys()


def test_no_modules_import_each_other():
    try:
        order = list(TopologicalSorter(IMPORTS).static_order())
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
    assert set(order) == IMPORTS.keys()


def test_each_package_imports_only_from_earlier_ones():
    assert [(module, imported) for module, imported in EDGES if RANK[top(imported)] > RANK[top(module)]] == []


def test_adapters_know_neither_keys_nor_git():
    assert [edge for edge in EDGES if top(edge[0]) == "adapters" and top(edge[1]) in ("crypto", "git")] == []


def test_only_adapters_know_a_particular_agent():
    assert [edge for edge in EDGES if top(edge[0]) != "adapters" and top(edge[1], 2) in AGENTS] == []
