"""Warm-up steps that a GPU runs before any request. They all write to page 0, which holds nothing yet."""

from collections.abc import Iterator

from baton.backends.runner import RunnerOptions
from baton.core.step import LogprobOptions, SampleRow, Sampling, Segment, StepPlan
from baton.ops.protocol import Model, draft_pass_of, logit_count


def warm_up_steps(model: Model, options: RunnerOptions) -> Iterator[StepPlan]:
    """The largest step is last, so that it is tried beside the graphs that the others capture."""
    yield from varied_steps(options, has_whole_prompts=getattr(model, "needs_whole_prompts", False))
    if draft_pass_of(model):
        yield draft_head_step(options)
    yield peak_memory_step(options, logit_count(model))


def peak_memory_step(options: RunnerOptions, vocab_size: int) -> StepPlan:
    """The step with the highest memory use: a full batch at the longest context, with every sampling option on."""
    longest, rows = _longest_context(options), range(options.max_rows)
    segments = [_segment(options, longest, min(longest, len(rows) - first_row)) for first_row in rows[::longest]]
    sampling, logprobs = Sampling(top_k=2, top_p=0.5, repetition_penalty=2), LogprobOptions(top=1, hidden_state=True)
    allowed = b"\xff" * -(-vocab_size // 8)
    sample_rows = [SampleRow(row, sampling, 0, [0], 0, [0], allowed, None, logprobs) for row in rows]
    return StepPlan(tuple(segments), tuple(sample_rows))


def draft_head_step(options: RunnerOptions) -> StepPlan:
    return StepPlan((_segment(options, 2, 1),), (SampleRow(0, Sampling()),), is_for_draft_head=True)


def varied_steps(options: RunnerOptions, has_whole_prompts: bool) -> Iterator[StepPlan]:
    """Kernels choose their tiles by a step's shape, and each choice is compiled when it is first made."""
    longest = _longest_context(options)
    shapes = [(1, 1), (options.torch.max_sequences, 1), (1, 32), (1, 256), (1, 1024)]
    for sequences, tokens in shapes:
        if sequences * tokens <= options.max_rows and tokens <= longest:
            for end in (tokens,) if has_whole_prompts else (tokens, longest):
                yield StepPlan((_segment(options, end, tokens),) * sequences, (SampleRow(0, Sampling()),))


def _longest_context(options: RunnerOptions) -> int:
    return min(options.torch.context_tokens, options.page_count * options.layout.page_size)


def _segment(options: RunnerOptions, end: int, tokens: int) -> Segment:
    pages = [0] * -(-end // options.layout.page_size)
    return Segment(end - tokens, [0] * tokens, pages, state_pages=pages if options.state_count else ())
