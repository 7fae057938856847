"""The arithmetic that lets every machine give the same bits."""

import ast
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from baton.backends.cpu import _native
from baton.core.step import Segment
from baton.ops.protocol import Projection
from tests.backends.driving import outputs_of


@pytest.mark.parametrize("scale", [1.0, -1.0, 2.0**-100])
def test_a_multiply_add_rounds_once(bench, instruction_set, scale):
    """The product is 2^-24 + 2^-54. Rounded to a double first, the sum would be a tie, and then go down to 1."""
    inputs = np.array([1, 1047553 * 2.0**-44], np.float32) * np.float32(scale)
    weight = bench.constant(np.array([[1, 1025 / 1024]], np.float16))
    segment = Segment(0, [0], [0], embeddings=inputs.tobytes())
    [found] = outputs_of(bench.tensors, lambda ops: ops.linear(ops.embed(weight), Projection(weight)), segment)
    assert found.tolist() == [[(1 + 2.0**-23) * scale]]


def test_sines_and_cosines_are_good_to_a_float(bench):
    frequencies = np.geomspace(1e-9, 4e6, 200, dtype=np.float32)  # up to 2^31 radians
    [found] = outputs_of(
        bench.tensors, lambda ops: ops.rotary_angles(frequencies.tolist()), Segment(0, [0] * 512, range(32))
    )
    angles = np.outer(np.arange(512, dtype=np.float32), frequencies).astype(np.float64)
    np.testing.assert_allclose(found, np.hstack([np.cos(angles), np.sin(angles)]), rtol=6e-8, atol=1e-15)


def test_the_kernels_call_no_transcendental_function_and_no_blas():
    imported = subprocess.check_output(["nm", "--dynamic", "--undefined-only", _native.__file__], text=True)
    assert "PyErr_" in imported
    assert not re.findall(r" _*(?:(?:exp|log|pow|cbrt|erf|hypot|a?(?:sin|cos|tan))\w{0,4}|c?blas\w*|fmaf?)\b", imported)


def test_no_constant_of_a_model_comes_from_the_c_library_or_a_blas():
    """The lint rule sees only functions, and these are operators. Sizes have whole powers."""

    def varies(node):
        is_whole = any(type(getattr(side, "value", None)) is int for side in (node.left, node.right))
        return (isinstance(node.op, ast.Pow) and not is_whole) or isinstance(node.op, ast.MatMult)

    source = Path(__file__).parents[2] / "src/baton"
    paths = [path for folder in ("models", "checkpoint", "images", "ops") for path in (source / folder).rglob("*.py")]
    nodes = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    assert not [f"{path}:{node.lineno}" for path, node in nodes if isinstance(node, ast.BinOp) and varies(node)]
