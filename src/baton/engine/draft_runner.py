"""Runs the draft model of speculative decoding. It is small, so it has one rank, in the worker's own process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from baton.backends import Runner, RunnerOptions, load_runner
from baton.backends.runner import TorchOptions
from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.core.step import StepPlan, StepResult
from baton.errors import SetupError
from baton.ops.weights import largest_weight
from baton.sizing.draft import DraftPlan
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
    config, pool = plan.config, plan.pool_of(sizes.pool_tokens // sizes.layout.page_size)
    torch = TorchOptions(
        device=f"cuda:{config.base_gpu_id}" if config.device == "cuda" else "cpu",
        dtype=config.compute_dtype,
        uses_triton=config.attention_backend == "triton",
        graph_rows=sizes.graph_rows,
        context_tokens=plan.context_tokens,
        max_sequences=sizes.max_running_requests,
    )
    options = RunnerOptions(
        *(pool.pages, pool.page_count, sizes.max_rows, sizes.threads, config.quantization),
        state_count=pool.state_count,
        torch=torch,
    )
    is_float16 = config.backend == "torch" and config.compute_dtype == "float16"
    reader = plan.checkpoint.reader(largest_weight(is_float16, is_quantized=config.quantization is not None))
    assert config.backend != "auto"
    runner = await asyncio.to_thread(load_runner, config.backend, plan.checkpoint.model, reader, options)
    try:
        yield DraftRunner(runner)
    finally:
        asyncio.get_running_loop().remove_reader(runner.fileno())
        runner.close()


def check_vocabulary(config: EngineConfig, served: Checkpoint, draft: Checkpoint) -> None:
    """Added tokens and padding may differ, as they do between the sizes of one family."""
    if served.path != draft.path:
        ours, theirs = (Tokenizer(each.path).backend.get_vocab(with_added_tokens=False) for each in (served, draft))
        if ours != theirs:
            raise SetupError(
                f"the draft model {config.speculative_draft_model_path} has another vocabulary than "
                f"{config.model_path}; choose a smaller model of the same family for --speculative-draft-model-path"
            )
