"""Packed weights, against the reference ops on the same weights dequantized."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.backends.torch.batch import upload
from baton.backends.torch.kernels.ops import TritonOps
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.weights import DeviceWeights
from baton.core.step import Segment, StepPlan
from baton.ops.protocol import Expert, Projection, Routing, Weight
from tests.backends.driving import Sketch
from tests.backends.kernels.comparing import DEVICE, DTYPES, assert_close, random
from tests.backends.random_formats import FORMATS, random_rows

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INPUTS, TOKENS = 281, [4, 0, 36]
REORDERED = replace(FORMATS["AWQ"], is_reordered=True)


class Checkpoint:
    def __init__(self):
        self._random = np.random.default_rng(0)
        self._rows, self._orders, self._scales, self.formats = {}, {}, {}, {}

    def add(self, weight_format, outputs, inputs):
        """Without a format, the weights are floats."""
        weight = Weight(str(len(self._rows)), (outputs, inputs))
        rows = random_rows(self._random, weight_format or FORMATS["Q8_0"], outputs, inputs)
        scale = self._scales.setdefault(rows.format, 0.25 / float(abs(rows.values()).max()))
        self._rows[weight] = rows._replace(format=replace(rows.format, scale=scale * rows.format.scale))
        if any(factor.role == "offset" for factor in rows.format.factors):
            rows.factors[-2][:] /= 1024
        self._orders[weight] = (self._random.permutation if rows.format.is_reordered else np.arange)(inputs)
        self.formats[weight] = weight_format and self._rows[weight].format
        return weight

    def read(self, weight):
        return self._rows[weight].values()[:, np.argsort(self._orders[weight])]

    def read_quantized(self, weight):
        rows = self._rows[weight]
        return [
            rows._replace(codes=rows.codes[some], factors=[each[some] for each in rows.factors])
            for some in np.s_[:3, 3:]
        ]

    def input_order(self, weight):
        return self._orders[weight]


def compare(checkpoint, forward, dtype):
    """Returns the packed weights."""
    torch.manual_seed(0)
    batch, outputs = upload(StepPlan((Segment(0, TOKENS, [0]),), ()), DEVICE), []
    for kind, formats in ((TorchOps, {}), (TritonOps, checkpoint.formats)):
        weights = DeviceWeights(Sketch(forward, 1, {}), DEVICE.torch, getattr(torch, dtype), False, formats)
        weights.load(checkpoint)
        outputs.append(forward(kind(batch, weights, random(0), None, None)) * 1)
    assert outputs[0].abs().max() > 0.05
    assert_close(outputs[1], outputs[0])
    return weights


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_an_embedding_and_its_tied_head(name, dtype):
    checkpoint = Checkpoint()
    table = checkpoint.add(FORMATS[name], 37, INPUTS)
    [packed] = compare(checkpoint, lambda ops: ops.linear(ops.embed(table), Projection(table)), dtype).matrices(table)
    size_bytes = sum(each.nbytes for each in (packed.codes, *packed.factors))
    assert size_bytes == pytest.approx(37 * INPUTS * FORMATS[name].device_bytes, rel=0.05)


@pytest.mark.parametrize("rows", [1, 41])
def test_fused_projections_of_unlike_formats(rows):
    checkpoint, x = Checkpoint(), random(rows, INPUTS)
    formats = None, FORMATS["Q6_K"], REORDERED, REORDERED, FORMATS["FP8"]
    parts = [Projection(checkpoint.add(each, 5, INPUTS)) for each in formats]
    compare(checkpoint, lambda ops: ops.linear(x, *parts), "float32")


@pytest.mark.parametrize(("name", "is_packed"), [("MXFP4", True), ("FP8", True), (None, False)])
def test_experts(name, is_packed):
    checkpoint, weight_format = Checkpoint(), FORMATS.get(name, REORDERED)
    shapes = (33, 72), (33, 72), (72, 33)
    experts = [Expert(*(Projection(checkpoint.add(weight_format, *each)) for each in shapes)) for _ in range(2)]
    x, logits = 4 * random(3, 72), random(3, 2)
    weights = compare(checkpoint, lambda ops: ops.experts(x, ops.route(logits, Routing(1)), experts, x * 0), "float32")
    assert hasattr(weights.experts(experts).up, "codes") == is_packed
