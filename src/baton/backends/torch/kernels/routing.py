"""The MoE top-k routing kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.ops.protocol import Routing


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
    routes = logits.new_empty((len(logits), 2 * routing.top_k), dtype=torch.float32)
    group_size = logits.shape[1] // routing.groups
    _route[(len(logits),)](
        logits, bias, routes, float(routing.scale), logits.stride(0),
        TOP_K=routing.top_k, IS_SOFTMAX=routing.scoring == "softmax", NORMALIZES=routing.normalizes,
        GROUPS=routing.groups, GROUP_SIZE=group_size, TOP_GROUPS=routing.top_groups,
        SCORES_PER_GROUP=routing.scores_per_group,
        BLOCK_GROUPS=triton.next_power_of_2(routing.groups), BLOCK_SIZE=triton.next_power_of_2(group_size),
        num_warps=1,
    )  # fmt: skip
    return routes


@triton.jit
def _best(ranking: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Marks the COUNT largest in each row. Among equals the lowest index wins."""
    places = tl.arange(0, ranking.shape[1])[None, :]
    is_chosen = tl.full(ranking.shape, 0, tl.int1)
    for _ in range(COUNT):
        left = tl.where(is_chosen, -float("inf"), ranking)
        winners = tl.min(tl.where(left == tl.max(left, 1)[:, None], places, ranking.shape[1]), 1)
        is_chosen |= places == winners[:, None]
    return is_chosen


@triton.jit
def _route(
    logits: tl.tensor, bias: tl.tensor, routes: tl.tensor, scale: tl.tensor, logit_stride: tl.tensor,
    TOP_K: tl.constexpr, IS_SOFTMAX: tl.constexpr, NORMALIZES: tl.constexpr, GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, SCORES_PER_GROUP: tl.constexpr, BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)[None, :]
    groups, members = places // BLOCK_SIZE, places % BLOCK_SIZE
    experts, is_expert = groups * GROUP_SIZE + members, (groups < GROUPS) & (members < GROUP_SIZE)
    values = tl.load(logits + row * logit_stride + experts, is_expert, -float("inf")).to(tl.float32)
    if IS_SOFTMAX:
        scores = tl.exp(values - tl.max(values, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = 1 / (1 + tl.exp(-values))
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + experts, is_expert, 0.0).to(tl.float32)
    # Even a row of NaN must choose, or its routes would be left unwritten.
    ranking = tl.where(is_expert, tl.where(ranking == ranking, ranking, -1e30), -float("inf"))
    if TOP_GROUPS < GROUPS:
        by_group = tl.reshape(ranking, [BLOCK_GROUPS, BLOCK_SIZE])
        group_scores = tl.sum(tl.where(_best(by_group, SCORES_PER_GROUP), by_group, 0.0), 1)
        is_open = tl.reshape(_best(group_scores[None, :], TOP_GROUPS), [BLOCK_GROUPS, 1])
        ranking = tl.reshape(tl.where(is_open, by_group, -float("inf")), [1, BLOCK_GROUPS * BLOCK_SIZE])
    is_chosen = _best(ranking, TOP_K)
    if NORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 1)[:, None] + 1e-20
    choices = routes + row * (2 * TOP_K) + tl.cumsum(is_chosen.to(tl.int32), 1) - 1
    tl.store(choices, experts.to(tl.float32), is_chosen)
    tl.store(choices + TOP_K, scores * scale, is_chosen)
