"""The source has the shape that the architecture page gives it, and its imports point one way."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from itertools import accumulate
from pathlib import Path

import pytest

pytestmark = pytest.mark.fast

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/baton"
ARCHITECTURE = ROOT / "docs/internals/architecture.md"
ENTRY_POINTS = {"__init__", "__main__"}
# None of these reads a file, a socket, the clock or a source of randomness.
PURE_MODULES = {
    *("array", "bisect", "collections", "dataclasses", "enum", "functools", "hashlib", "heapq", "itertools", "math"),
    *("msgspec", "struct", "typing"),
}


def table_order():
    table = ARCHITECTURE.read_text().partition("| Under `src/baton/`")[2].partition("\n\n")[0]
    return re.findall(r"`(\w+)(?:/|\.py)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))


def part_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


@cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports(path):
    """Dotted names, those in functions and under TYPE_CHECKING included."""
    for node in nodes(path):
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
        names = {node.id for node in nodes(path) if isinstance(node, ast.Name)}
        assert not names & {"open", "print", "input"}, path


def modules():
    """The package itself is left out: it names `Engine`, which it imports on first use."""
    return {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
        if path != SOURCE / "__init__.py"
    }


def module_imports():
    paths = modules()
    return {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)} & set(paths)
        for module, path in paths.items()
    }


def ancestors(module):
    """From `baton` down to the module itself."""
    return accumulate(module.split("."), "{}.{}".format)


def test_no_modules_import_each_other():
    TopologicalSorter(module_imports()).prepare()  # its error names the cycle


def test_imports_point_one_way_in_every_folder():
    """An import is an edge between the two entries, modules or subfolders, at which its ends' paths part."""
    edges = defaultdict(set)
    for module, targets in module_imports().items():
        for target in targets:
            for ours, theirs in zip(ancestors(module), ancestors(target), strict=False):
                if ours != theirs:
                    edges[ours].add(theirs)
                    break
    assert edges["baton.router.proxy"]
    TopologicalSorter(edges).prepare()


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for module, path in modules().items():
        for node in nodes(path):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(module)
    assert not {name: found for name, found in places.items() if len(found) > 1}


def test_nothing_imports_a_test_module():
    """What tests and benchmarks share belongs in a helper module."""
    assert not [
        f"{path.relative_to(ROOT)} imports {name}"
        for folder in ("tests", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
        for name in imports(path)
        if re.match(r"tests\.(\w+\.)*test_", name)
    ]


@pytest.mark.parametrize("page", sorted(ARCHITECTURE.parent.glob("*.md")), ids=lambda page: page.name)
def test_the_paths_in_the_contributors_pages_exist(page):
    named = re.findall(r"`([a-z][\w./]*(?:/|\.py|\.h|\.cpp))`", page.read_text())
    assert named
    assert not [name for name in named if not (SOURCE / name).exists() and not (ROOT / name).exists()]


def test_the_command_line_is_read_without_the_heavy_imports():
    code = "import sys, baton.cli; baton.cli.make_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"aiohttp", "numpy", "rich", "tokenizers"} & set(loaded)
