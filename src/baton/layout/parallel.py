"""How tensor, pipeline, data and expert parallelism shard a model, and how KV is resharded between two workers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.layout import HiddenState, LatentState, LayerState, PageLayout, uses_state_pages


class IndivisibleError(Exception):
    """The model cannot be sharded over so many ranks. `size` names the field of `Parallelism` at fault."""

    def __init__(self, size: str, what: str) -> None:
        super().__init__(what)
        self.size = size


@dataclass(frozen=True)
class Parallelism:
    tensor: int = 1  # ranks over which each layer of a replica is sharded
    pipeline: int = 1
    data: int = 1  # replicas, each with requests and a pool of its own
    expert: int = 1  # groups of ranks among which the routed experts are divided
    shares_experts: bool = False  # DP attention: replicas share the routed experts, and so run in lockstep

    @property
    def rank_count(self) -> int:
        return self.tensor * self.pipeline * self.data

    @property
    def expert_ranks(self) -> int:
        """How many ranks hold one copy of a layer's routed experts between them."""
        return self.tensor * (self.data if self.shares_experts else 1)

    def shards(self) -> list["Shard"]:
        """In rank order, which keeps the ranks that communicate most next to each other."""
        positions = [(replica, stage) for replica in range(self.data) for stage in range(self.pipeline)]
        if self.shares_experts:
            positions.sort(key=lambda position: position[1])
        return [Shard(self, replica, stage, index) for replica, stage in positions for index in range(self.tensor)]


class ExpertShard(NamedTuple):
    """One rank's part of a layer's routed experts."""

    experts: range
    inner: range  # outputs of their gate and up projections
    hidden: range  # outputs of their down projections


class ExpertShards(NamedTuple):
    each: tuple[ExpertShard, ...]  # for the ranks of the expert group
    rank: int

    @property
    def own(self) -> ExpertShard:
        return self.each[self.rank]

    @property
    def whole(self) -> ExpertShard:
        return ExpertShard(*(range(last.stop) for last in self.each[-1]))


@dataclass(frozen=True)
class Shard:
    """One rank's part of the model."""

    sizes: Parallelism = Parallelism()
    replica: int = 0
    stage: int = 0
    index: int = 0  # among the tensor-parallel ranks

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.sizes.pipeline - 1

    def layers(self, count: int) -> range:
        """This stage's layers. The last stage also has the LM head, so it never gets an extra layer."""
        stages = self.sizes.pipeline
        if stages > count:
            raise IndivisibleError("pipeline", f"{count} layers")
        return range(-(-count * self.stage // stages), -(-count * (self.stage + 1) // stages))

    def heads(self, count: int, *, may_repeat: bool = False) -> range:
        """This rank's heads. With `may_repeat`, heads are replicated if there are more ranks than heads (GQA)."""
        size = self.sizes.tensor
        if count % size and not (may_repeat and size % count == 0):
            raise IndivisibleError("tensor", f"{count} heads")
        return range(first := count * self.index // size, first + max(count // size, 1))

    def columns(self, count: int) -> range:
        return _part(count, self.index, self.sizes.tensor, "tensor")

    def column_counts(self, count: int) -> list[int]:
        """How many columns each tensor-parallel rank has."""
        return [len(replace(self, index=index).columns(count)) for index in range(self.sizes.tensor)]

    def experts(self, count: int, inner: int, hidden: int) -> ExpertShards:
        """Experts are divided among groups of ranks, and a group's ranks divide each of their matrices' outputs."""
        if count % self.sizes.expert:
            raise IndivisibleError("expert", f"{count} experts")
        ranks, groups = self.sizes.expert_ranks, self.sizes.expert
        each = tuple(
            ExpertShard(
                _part(count, group, groups, "expert"),
                *(_part(columns, index, ranks // groups, "tensor") for columns in (inner, hidden)),
            )
            for group in range(groups)
            for index in range(ranks // groups)
        )
        return ExpertShards(each, self.expert_rank)

    def layers_of(self, whole: PageLayout) -> range:
        """This stage's layers of a page. The last stage also has a draft head's."""
        own = self.layers(whole.model_layers)
        return range(own.start, len(whole.layers)) if self.is_last_stage else own

    def heads_of(self, state: LayerState) -> range:
        return self.heads(state.heads, may_repeat=True)

    def layout(self, whole: PageLayout) -> PageLayout:
        """This rank's shard of the whole model's pages. Its layers are numbered from 0."""
        states = tuple(
            state if isinstance(state, LatentState | HiddenState) else replace(state, heads=len(self.heads_of(state)))
            for state in (whole.layers[layer] for layer in self.layers_of(whole))
        )
        return replace(whole, layers=states)

    @property
    def expert_rank(self) -> int:
        return (self.replica * self.sizes.tensor + self.index) % self.sizes.expert_ranks


def _part(count: int, index: int, parts: int, size: str) -> range:
    if parts > count:
        raise IndivisibleError(size, f"{count} columns")
    return range(count * index // parts, count * (index + 1) // parts)


class Span(NamedTuple):
    """Bytes of one rank's page that belong in another's."""

    source_bytes: int
    target_bytes: int
    size_bytes: int


def spans(whole: PageLayout, source: Shard, target: Shard, is_state: bool) -> list[Span]:
    """What `source` sends `target` of each page. Over all of a replica's ranks, these fill the target's page once."""
    merged: list[Span] = []
    for span in _head_spans(whole, source, target, is_state):
        if merged and (last := merged[-1]) and span[:2] == (last[0] + last.size_bytes, last[1] + last.size_bytes):
            merged[-1] = last._replace(size_bytes=last.size_bytes + span.size_bytes)
        else:
            merged.append(span)
    return merged


def _head_spans(whole: PageLayout, source: Shard, target: Shard, is_state: bool) -> Iterator[Span]:
    source_layout, source_layers = source.layout(whole), source.layers_of(whole)
    target_layout, target_layers = target.layout(whole), target.layers_of(whole)
    for layer in source_layers:
        state = whole.layers[layer]
        if layer not in target_layers or uses_state_pages(state) != is_state:
            continue
        copies = max(source.sizes.tensor // state.heads, 1)
        if source.index % copies != target.index % copies:  # of the ranks that replicate a head, just one sends it
            continue
        had, wanted, head_bytes = source.heads_of(state), target.heads_of(state), whole.head_bytes(state)
        if common := range(max(had.start, wanted.start), min(had.stop, wanted.stop)):
            yield Span(
                source_layout.offset_bytes(source_layers.index(layer)) + had.index(common.start) * head_bytes,
                target_layout.offset_bytes(target_layers.index(layer)) + wanted.index(common.start) * head_bytes,
                len(common) * head_bytes,
            )
