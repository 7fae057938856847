import ast
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from baton.backends.torch import kernels

pytestmark = pytest.mark.slow

# The most that a block may have. Of the sm_8x cards, sm_86 and sm_89 allow the least.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def compile_for(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.backends.kernels.compiling", str(capability)]
    root = Path(__file__).parents[3]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=880)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def callees():
    """Each `triton.jit` function of the package, and the names that it calls."""
    trees = [ast.parse(path.read_text()) for path in Path(kernels.__file__).parent.glob("*.py")]
    functions = [node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)]
    return {
        function.name: {ast.unparse(node.func) for node in ast.walk(function) if isinstance(node, ast.Call)}
        for function in functions
        if any("triton.jit" in ast.unparse(decorator) for decorator in function.decorator_list)
    }


@pytest.mark.timeout(900)
def test_every_kernel_compiles_and_fits_each_card():
    calls = callees()
    entry_points = calls.keys() - set().union(*calls.values())  # the others are compiled into these
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(compile_for, SHARED_BYTES))
    for launches, limit_bytes in zip(results, SHARED_BYTES.values(), strict=True):
        assert {name for name, _ in launches} == entry_points
        assert [(name, size_bytes) for name, size_bytes in launches if size_bytes > limit_bytes] == []
