"""Compiles what `TritonOps` launches for full-size bfloat16 models, for a card that need not be here.

`python -m tests.backends.kernels.compiling 90` prints each launch's kernel and bytes of shared memory, as JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.backends.torch.batch import DeviceBatch, pack
from baton.backends.torch.kernels.ops import TritonOps
from baton.backends.torch.weights import ExpertStack
from baton.core.step import Segment, StepPlan
from baton.layout import AttentionState, LatentState, PageLayout, PoolLayout, RecurrentState
from baton.ops.protocol import ClampedSwiGLU, Expert, Projection, Routing, Weight

LAYERS = (
    AttentionState(8, 128),
    LatentState(512, 64),
    AttentionState(4, 256, 1024),
    RecurrentState(16, 2, 128, 128, 4),
)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_step(lengths):
    plan = StepPlan(tuple(Segment(4096, [0] * length, [0], state_pages=[0]) for length in lengths), ())
    layout, rows = PoolLayout(PageLayout(LAYERS, 16, "bfloat16"), 1024, 1024), sum(lengths)
    weights = SimpleNamespace(
        vector=lambda weight: empty(*weight.shape, dtype=torch.float32),
        experts=lambda each: ExpertStack(
            empty(256, 2 * 2048, 7168),
            empty(256, 7168, 2048),
            *[each[0].up.bias and empty(256, width) for width in (2 * 2048, 7168)],
        ),
        is_rounded=lambda _: False,
    )
    pool = empty(layout.size_bytes, dtype=torch.uint8)
    ops = TritonOps(DeviceBatch(plan, torch.from_numpy(pack(plan))), weights, pool, layout, None)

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
    run_step([1])
    run_step([8191, 1])
    return compiled


if __name__ == "__main__":
    kernels = compile_launches(int(sys.argv[1]))
    assert all(kernel.asm["cubin"] for kernel in kernels)
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))
