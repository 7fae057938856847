"""Compiles what `TritonOps` launches for full-size bfloat16 models, for a card that need not be here.

`python -m tests.backends.kernels.compiling 90` prints each launch's kernel and bytes of shared memory, as JSON.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.backends.torch.batch import DeviceBatch, pack
from baton.backends.torch.device import Device
from baton.backends.torch.kernels import quantized
from baton.backends.torch.kernels.copying import copy_pieces
from baton.backends.torch.kernels.lora import GraphAdapters
from baton.backends.torch.kernels.ops import TritonOps
from baton.backends.torch.kernels.selection import RadixSelection
from baton.backends.torch.packed import PackedMatrix
from baton.backends.torch.weights import ExpertStack
from baton.core.step import Segment, StepPlan
from baton.layout import AttentionState, HiddenState, LatentState, PageLayout, PoolLayout, RecurrentState
from baton.ops.protocol import ClampedSwiGLU, Expert, Projection, Routing, Weight
from tests.backends.random_formats import FORMATS

LAYERS = (
    AttentionState(8, 128),
    LatentState(512, 64),
    AttentionState(4, 256, 1024),
    RecurrentState(16, 2, 128, 128, 4),
    HiddenState(7168),
)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ops_for(lengths, kv_dtype="bfloat16", matrices=empty):
    plan = StepPlan(tuple(Segment(4096, [0] * length, [0], state_pages=[0]) for length in lengths), ())
    layout = PoolLayout(PageLayout(LAYERS, 16, kv_dtype), 1024, 1024)
    weights = SimpleNamespace(
        vector=lambda weight: empty(*weight.shape, dtype=torch.float32),
        experts=lambda each: ExpertStack(
            matrices(256, 2 * 2048, 7168),
            matrices(256, 7168, 2048),
            *[each[0].up.bias and empty(256, width) for width in (2 * 2048, 7168)],
        ),
        is_rounded=lambda _: False,
    )
    pool = empty(layout.size_bytes, dtype=torch.uint8)
    return TritonOps(DeviceBatch(plan, torch.from_numpy(pack(plan))), weights, pool, layout, None)


def run_step(lengths):
    ops, rows = ops_for(lengths), sum(lengths)

    def x(width):
        return empty(rows, width)

    def rotated(head_dim, *head_counts):
        angles = empty(rows, head_dim, dtype=torch.float32)
        return [ops.rotary(x(heads * head_dim), angles, head_dim) for heads in head_counts]

    # An 8B Llama, with Qwen3's norms of heads.
    ops.rms_norm(ops.add(x(4096), x(4096)), Weight("norm", (4096,)), 1e-5)
    ops.rms_norm(x(4096), Weight("head_norm", (128,)), 1e-5)
    ops.attention(*rotated(128, 32, 8), x(1024), 0, 0.1)
    ops.gate(x(14336), x(14336), "silu")
    # DeepSeek V3.
    rotary_queries, rotary_keys = rotated(64, 128, 1)
    ops.latent_attention(x(128 * 512), rotary_queries, x(512), rotary_keys, 1, 0.1)
    routes = ops.route(x(256), Routing(8, "sigmoid", True, 2.5, Weight("bias", (256,)), 8, 4, 2))
    ops.experts(x(7168), routes, [Expert(*[Projection(Weight("expert", (2048, 7168)))] * 3)], x(7168))
    # Gemma 3's window, and Qwen3-Next's recurrent layer.
    ops.attention(*rotated(256, 8, 4), x(1024), 2, 0.1)
    channels = ops.short_convolution(x(8192), Weight("taps", (4, 8192)), 3)
    ops.gated_delta(channels, x(32), x(32), Weight("rate", (32,)), Weight("bias", (32,)), 3)
    if len(lengths) == 1:  # gpt-oss's sinks and experts, and Mamba-2. Their other launches differ only as above
        ops.attention(*rotated(128, 32, 8), x(1024), 0, 0.1, Weight("sinks", (32,)))
        biased = Projection(Weight("expert", (2048, 7168)), Weight("bias", (2048,)))
        ops.experts(x(7168), routes, [Expert(*[biased] * 3)], x(7168), None, ClampedSwiGLU(1.702, 7.0))
        channels = ops.short_convolution(x(8192), Weight("taps", (4, 8192)), 3, Weight("bias", (8192,)))
        ops.selective_scan(channels, x(32), *[Weight("vector", (32,))] * 3, 3)


def packed(name):
    return lambda *shape: PackedMatrix.empty(FORMATS[name], shape, torch.device("meta"))


def run_quantized_step(lengths):
    ops, rows = ops_for(lengths, "int8", packed("MXFP4")), sum(lengths)
    ops.attention(empty(rows, 4096), empty(rows, 1024), empty(rows, 1024), 0, 0.1)
    ops.latent_attention(empty(rows, 128 * 512), empty(rows, 128 * 64), empty(rows, 512), empty(rows, 64), 1, 0.1)
    experts, routes = [Expert(*[Projection(Weight("expert", (2048, 7168)))] * 3)], empty(rows, 16, dtype=torch.float32)
    ops.experts(empty(rows, 7168), routes, experts, empty(rows, 7168))
    for name in ("Q4_K", "int8", "FP8") if rows == 1 else ("Q4_K",):
        quantized.multiply(empty(rows, 4096), packed(name)(14336, 4096))


def run_the_rest():
    ops_for([1]).store_hidden_states(empty(1, 7168), 4)
    quantized.gather(packed("Q6_K")(128256, 4096), empty(1, dtype=torch.int32), empty(1, 4096))
    GraphAdapters({(): 0}, empty(2, 4, dtype=torch.int64)).apply(empty(4, 4096), (), empty(4, 6144))
    logits, setting = empty(4, 128256, dtype=torch.float32), empty(4, 1, dtype=torch.float64)
    RadixSelection().by_count(logits, setting)
    RadixSelection().by_weight(logits, setting.float(), setting.float(), setting)
    copy_pieces(np.zeros((4, 2), np.int64), 65536, Device("cpu"))


def compile_launches(capability):
    """Triton's own launcher specializes the arguments and builds the `ASTSource`. It stops short of the card."""
    compiled = []
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def compile_instead(kernel, grid):
        return lambda *args, **kwargs: compiled.append(kernel.run(*args, grid=grid, warmup=True, **kwargs))

    triton.JITFunction.__getitem__ = compile_instead
    for lengths in ([1], [8191, 1]):
        run_step(lengths)
        run_quantized_step(lengths)
    run_the_rest()
    return compiled


if __name__ == "__main__":
    kernels = compile_launches(int(sys.argv[1]))
    assert all(kernel.asm["cubin"] for kernel in kernels)
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))
