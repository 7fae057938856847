"""Runs the draft model of speculative decoding. It is small, so it has one rank, in the worker's own process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from baton.backends import Runner
from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.core.step import StepPlan, StepResult
from baton.engine.ranks.rank import Assignment
from baton.errors import SetupError
from baton.layout.parallel import Shard
from baton.sizing.draft import DraftPlan
from baton.sizing.model_files import load_tokenizer
from baton.sizing.sizes import Sizes
from baton.text.tokenizer import Tokenizer


class DraftRunner:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def listen(self, on_results: Callable[[list[StepResult]], None], on_failure: Callable[[str], None]) -> None:
        def collect() -> None:
            try:
                on_results(self._runner.collect())
            except Exception as error:
                on_failure(f"a step of the draft model failed: {error}")
                raise

        asyncio.get_running_loop().add_reader(self._runner.fileno(), collect)

    def submit(self, plan: StepPlan) -> None:
        self._runner.submit(plan)


@asynccontextmanager
async def open_draft_runner(plan: DraftPlan, sizes: Sizes) -> AsyncIterator[DraftRunner]:
    pool = plan.pool_of(sizes.pool_tokens // sizes.layout.page_size)
    assignment = Assignment.of(Shard(), plan.config, replace(sizes, pool=pool, context_length=plan.context_tokens))
    reader = plan.checkpoint.reader(assignment.largest_weight)
    runner = await asyncio.to_thread(assignment.load, plan.checkpoint, reader)
    try:
        yield DraftRunner(runner)
    finally:
        asyncio.get_running_loop().remove_reader(runner.fileno())
        runner.close()


def check_vocabulary(config: EngineConfig, served: Checkpoint, draft: Checkpoint) -> None:
    """Added tokens and padding may differ, as they do between the sizes of one family."""
    if served.path != draft.path:
        tokenizers = load_tokenizer(config, served.path), Tokenizer(draft.path)
        ours, theirs = (each.backend.get_vocab(with_added_tokens=False) for each in tokenizers)
        if ours != theirs:
            raise SetupError(
                f"the draft model {config.speculative_draft_model_path} has another vocabulary than "
                f"{config.model_path}; choose a smaller model of the same family for --speculative-draft-model-path"
            )
