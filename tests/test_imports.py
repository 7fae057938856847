"""Imports point down the table in docs/architecture.md, and `core` and `layout` cannot reach the world outside."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/baton"
ENTRY_POINTS = {"__init__", "__main__"}
# None of these reads a file, a socket, the clock or a source of randomness.
PURE_MODULES = {
    *("array", "bisect", "collections", "dataclasses", "enum", "functools", "hashlib", "heapq", "itertools", "math"),
    *("msgspec", "struct", "typing"),
}


def table_order():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Under `src/baton/`")[2].partition("\n\n")[0]
    return re.findall(r"`(\w+)(?:/|\.py)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))


def part_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


def imports(path):
    """Dotted names, those in functions and under TYPE_CHECKING included."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import; write it from `baton`"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_table_has_every_part_once():
    assert sorted(table_order()) == sorted({part_of(path) for path in SOURCE.rglob("*.py")} - ENTRY_POINTS)


def test_imports_point_down_the_table():
    order = [*ENTRY_POINTS, *table_order(), "__version__"]
    upward = [
        f"{path.relative_to(SOURCE)} imports {name}"
        for path in SOURCE.rglob("*.py")
        for name in imports(path)
        if name.partition(".")[0] == "baton" and f"{name}.".split(".")[1] not in order[order.index(part_of(path)) :]
    ]
    assert not upward


@pytest.mark.parametrize("part", ["core", "layout"])
def test_does_no_io(part):
    for path in (SOURCE / part).rglob("*.py"):
        others = {name.partition(".")[0] for name in imports(path) if not name.startswith(f"baton.{part}.")}
        assert others <= PURE_MODULES, path
        names = {node.id for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Name)}
        assert not names & {"open", "print", "input"}, path


def test_no_modules_import_each_other():
    """Within a part too. The package itself is left out: it names `Engine`, which it imports on first use."""
    paths = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    imported = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        for module, path in paths.items()
        if module != "baton"
    }
    TopologicalSorter(imported).prepare()  # its error names the cycle


def test_the_command_line_is_read_without_the_heavy_imports():
    code = "import sys, baton.cli; baton.cli.make_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"aiohttp", "numpy", "rich", "tokenizers"} & set(loaded)
