"""Wraps a language model's runner, and runs the vision encoder ahead of the steps that need it.

Each vision stage has its own runner. Only the tiles that a step computes are encoded. So a cached or transferred prefix
costs nothing, and no features are kept for a retracted or migrated request.
"""

import dataclasses
import selectors
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from baton.backends.runner import Profile, ProfileOptions, Runner, RunnerOptions
from baton.core.step import LogprobOptions, SampleRow, Sampling, Segment, StepPlan, StepResult, Tile
from baton.layout import VALUE_BYTES
from baton.memory.pool_bytes import PoolBytes
from baton.ops.adapter import AdapterWeights
from baton.ops.protocol import Model
from baton.ops.vision import VisionModel, VisionStage
from baton.ops.weights import WeightReader

_CACHED_FEATURE_BYTES = 2**28  # cached, so that a tile which chunked prefill splits is encoded once
_CACHED_TILES = 32


class _TileEncoder(NamedTuple):
    stage: VisionStage
    runner: Runner
    page_count: int
    results: list[StepResult]  # collected, and not yet taken

    def run(self, given: bytes, tile: Tile) -> Generator[None, None, bytes]:
        """Yields for as long as its runner is busy."""
        values, positions = self.stage.arrange(given, tile)
        rows, embeddings = range(len(values)), values.astype(np.float32, copy=False).tobytes()
        segment = Segment(
            0, [0] * len(rows), range(self.page_count), embeddings, rotary_positions=positions, embedded_rows=rows
        )
        greedy, with_state = Sampling(temperature=0), LogprobOptions(hidden_state=True)
        self.runner.submit(StepPlan((segment,), tuple(SampleRow(row, greedy, logprobs=with_state) for row in rows)))
        while not self.results:
            yield
        return b"".join(row.hidden_state for row in self.results.pop().logprobs if row)


class VisionRunner:
    """A plan waits here until its tiles are encoded, and later plans queue behind it. `collect` advances them."""

    def __init__(
        self, model: Model, vision: VisionModel, options: RunnerOptions, load: Callable[[Model, RunnerOptions], Runner]
    ) -> None:
        self._row_bytes = vision.width * VALUE_BYTES["float32"]
        self._waiting: deque[Iterator[None]] = deque()
        self._features: dict[tuple[bytes, int], bytes] = {}  # an LRU cache keyed by pixels and columns, newest last
        self._encoders: list[_TileEncoder] = []
        with ExitStack() as closing:
            self._selector = closing.enter_context(selectors.DefaultSelector())
            self._text = load(model, options)
            closing.callback(self._text.close)
            for stage in vision.stages:
                stage_options = _options_for(stage, options)
                runner = load(stage, stage_options)
                closing.callback(runner.close)
                self._encoders.append(_TileEncoder(stage, runner, stage_options.page_count, []))
            self._closing = closing.pop_all()
        self._runners = [self._text, *(encoder.runner for encoder in self._encoders)]

    @property
    def numerics_id(self) -> str:
        return self._text.numerics_id

    @property
    def pool(self) -> PoolBytes:
        return self._text.pool

    @property
    def pool_descriptor(self) -> int | None:
        return self._text.pool_descriptor

    def submit(self, plan: StepPlan) -> None:
        if not self._selector.get_map():
            for runner in self._runners:
                self._selector.register(runner.fileno(), selectors.EVENT_READ)
        if self._waiting or any(segment.tiles for segment in plan.segments):
            self._waiting.append(self._encode_and_submit(plan))
            self._advance()
        else:
            self._text.submit(plan)

    def submit_masks(self, masks: Sequence[bytes]) -> None:
        self._text.submit_masks(masks)

    def fileno(self) -> int:
        return self._selector.fileno()  # epoll's or kqueue's, which is readable while any that it watches is

    def collect(self) -> list[StepResult]:
        for encoder in self._encoders:
            encoder.results.extend(encoder.runner.collect())
        self._advance()
        return self._text.collect()

    def close(self) -> None:
        self._waiting.clear()
        self._closing.close()

    def add_adapter(self, number: int, adapter: AdapterWeights) -> None:
        self._stop_watching()
        self._text.add_adapter(number, adapter)

    def remove_adapter(self, number: int) -> None:
        self._stop_watching()
        self._text.remove_adapter(number)

    def load_weights(self, reader: WeightReader) -> None:
        self._features.clear()
        self._on_each(lambda runner: runner.load_weights(reader))

    def release_weights(self) -> None:
        self._on_each(lambda runner: runner.release_weights())

    def release_pool(self) -> None:
        self._on_each(lambda runner: runner.release_pool())

    def restore_pool(self) -> None:
        self._on_each(lambda runner: runner.restore_pool())

    def start_profile(self, options: ProfileOptions) -> None:
        self._on_each(lambda runner: runner.start_profile(options))

    def stop_profile(self) -> Profile:
        self._stop_watching()
        profiles = [runner.stop_profile() for runner in self._runners]
        return profiles[0]._replace(events=[event for profile in profiles for event in profile.events])

    def start_counting_experts(self) -> None:
        self._stop_watching()
        self._text.start_counting_experts()

    def stop_counting_experts(self) -> list[NDArray[np.int64]]:
        self._stop_watching()
        return self._text.stop_counting_experts()

    def _on_each(self, change: Callable[[Runner], None]) -> None:
        self._stop_watching()
        for runner in self._runners:
            change(runner)

    def _stop_watching(self) -> None:
        """Unregisters the runners until the next step, since an admin call may change their descriptors."""
        for descriptor in list(self._selector.get_map()):
            self._selector.unregister(descriptor)

    def _advance(self) -> None:
        while self._waiting:
            try:
                next(self._waiting[0])
            except StopIteration:
                self._waiting.popleft()
            else:
                return

    def _encode_and_submit(self, plan: StepPlan) -> Iterator[None]:
        segments: list[Segment] = []
        for segment in plan.segments:
            features = []
            for tile in segment.tiles:
                features.append((yield from self._encode(tile)))
            segments.append(_with_features(segment, features, self._row_bytes) if features else segment)
        self._text.submit(replace(plan, segments=tuple(segments)))

    def _encode(self, tile: Tile) -> Generator[None, None, bytes]:
        if not self._encoders:
            return bytes(tile.token_count * self._row_bytes)
        key, cached = (tile.pixels, tile.columns), self._features
        if (values := cached.pop(key, None)) is None:
            values = tile.pixels
            for encoder in self._encoders:
                values = yield from encoder.run(values, tile)
        room_bytes = _CACHED_FEATURE_BYTES - len(values)
        while cached and (len(cached) >= _CACHED_TILES or sum(map(len, cached.values())) > room_bytes):
            del cached[next(iter(cached))]
        cached[key] = values
        return values


def _with_features(segment: Segment, features: list[bytes], row_bytes: int) -> Segment:
    """Replaces a segment's tiles by the embeddings of those of their tokens that it has."""
    start, end = segment.start, segment.start + len(segment.tokens)
    rows: list[int] = []
    embeddings = []
    for tile, values in zip(segment.tiles, features, strict=True):
        first, stop = max(tile.start, start), min(tile.start + tile.token_count, end)
        rows += range(first - start, stop - start)
        embeddings.append(values[(first - tile.start) * row_bytes : (stop - tile.start) * row_bytes])
    return replace(segment, embeddings=b"".join(embeddings), embedded_rows=rows, tiles=())


def _options_for(stage: VisionStage, text: RunnerOptions) -> RunnerOptions:
    """A private pool for one tile, no other ranks, and weights that are never quantised."""
    return RunnerOptions(
        dataclasses.replace(text.layout, layers=stage.layer_states),
        page_count=-(-stage.max_rows // text.layout.page_size),
        max_rows=stage.max_rows,
        threads=text.threads,
        torch=dataclasses.replace(text.torch, graph_rows=0, context_tokens=stage.max_rows, max_sequences=1),
    )
