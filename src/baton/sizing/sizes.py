"""Turn the options that the user left unset into sizes that suit the model and the machine."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from baton.backends.cpu.packing import packed_bytes
from baton.backends.cpu.quantization import quantizing
from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.core.costs import CostShape
from baton.core.state_pages import StateShape
from baton.errors import SetupError
from baton.layout import VALUE_BYTES, PageLayout, PoolLayout
from baton.layout.parallel import Parallelism, Shard
from baton.memory.allocation import can_share_huge_pages
from baton.ops.trace import weights_of
from baton.runtime import machine
from baton.sizing import gpus
from baton.sizing.cost_shape import cost_shape
from baton.sizing.draft import DRAFT_TOKENS, DraftPlan, as_served, plan_draft, speculates
from baton.sizing.gpu_memory import MemoryNeeds, device_weight_bytes, encoder_working_bytes, needs_of, pool_room_bytes
from baton.sizing.numa_plan import UNBOUND
from baton.sizing.parallelism import resolve_parallelism
from baton.sizing.pool_plan import PoolPlan, page_layout
from baton.sizing.tier_settings import check_tiers, host_tier_bytes

_PROCESS_BYTES = 200 * 10**6  # Python, the tokenizer and a step's activations
# Shares of the spare memory. The prefix cache fills the pool in time, so the default leaves room for other programs.
# The pool takes up to the larger share if one full context needs it.
_POOL_SHARE, _MAX_POOL_SHARE = 0.3, 0.8
_GPU_PROCESS_BYTES = 2 * 10**9  # PyTorch with CUDA's libraries, and pinned buffers
_MAX_RUNNING_REQUESTS = 256
_GRAPH_ROWS = 256
# Chunked prefill: a chunk is long enough to run at full speed, and no longer, since decoding streams wait for it.
_CHUNK_TOKENS_PER_THREAD, _MIN_CHUNK_TOKENS, _MAX_CHUNK_TOKENS = 96, 192, 2048
_ROWS_PER_EXPERT = 32  # with fewer, MoE prefill is bound by memory bandwidth, as decode is


@dataclass(frozen=True)
class Sizes:
    parallelism: Parallelism
    pool: PoolLayout  # of a replica, as if it had one rank
    state_shape: StateShape | None
    pool_tokens: int  # what --max-total-tokens is, or would be
    threads: int
    context_length: int
    max_running_requests: int
    chunk_tokens: int
    graph_rows: int  # the largest batch that runs as a CUDA graph
    has_whole_prompts: bool = False  # the model allows no chunked prefill, so one prompt may exceed `chunk_tokens`
    draft: DraftPlan | None = None
    cost_shape: CostShape = field(default_factory=CostShape)

    @property
    def layout(self) -> PageLayout:
        return self.pool.pages

    @property
    def max_rows(self) -> int:
        return max(self.chunk_tokens, self.context_length * self.has_whole_prompts) + self.max_running_requests

    @property
    def sequence_tokens(self) -> int:
        """The most tokens of one sequence that the pool can compute."""
        pool, state = self.pool, self.state_shape
        tokens = pool.page_count * self.layout.page_size
        if state and state.most_pages(tokens, self.chunk_tokens) > pool.state_count:
            return pool.state_count * self.layout.page_size
        return tokens


def compute_sizes(
    config: EngineConfig,
    checkpoint: Checkpoint,
    workers: int = 1,
    *,
    gpu_sharers: int = 1,
    memory_is_allotted: bool = False,
) -> Sizes:
    """The sizes for each of `workers` that start together. Sized one by one, each would claim the same memory."""
    checkpoint = as_served(config, checkpoint)
    context_length = config.context_length or checkpoint.context_length
    if context_length > checkpoint.context_length:
        raise SetupError(
            f"--context-length {context_length} is beyond the {checkpoint.context_length} tokens "
            "that the model was made for; pass that or less"
        )
    if config.chunked_prefill_size == 0:
        raise SetupError("--chunked-prefill-size 0 would compute nothing; pass a positive size, or -1")
    has_whole_prompts = checkpoint.model.needs_whole_prompts
    if has_whole_prompts and config.enable_hierarchical_cache:
        raise SetupError("--enable-hierarchical-cache does nothing for this model, which can reuse no prefix")
    check_tiers(config)
    parallelism = resolve_parallelism(config, checkpoint)
    local_shards = parallelism.shards()[: parallelism.rank_count // config.nnodes]
    page_size, processes = config.page_size, workers * len(local_shards)
    # Workers on the cpu backend lend each other idle cores, so each has a thread for every core.
    threads = config.threads or max(machine.usable_cores() // (processes if config.backend == "torch" else 1), 1)
    min_chunk_tokens = max(_MIN_CHUNK_TOKENS, _ROWS_PER_EXPERT * checkpoint.model.moe_sparsity)
    chunk_tokens = config.chunked_prefill_size or min(
        max(_CHUNK_TOKENS_PER_THREAD * threads, min_chunk_tokens), _MAX_CHUNK_TOKENS
    )
    chunk_tokens = context_length if chunk_tokens == -1 else chunk_tokens
    plan = PoolPlan(config, page_layout(config, checkpoint), context_length, chunk_tokens)
    draft = plan_draft(config, checkpoint, context_length, chunk_tokens)
    if memory_is_allotted and config.max_total_tokens:
        page_count = config.max_total_tokens // page_size
    elif config.device == "cuda":
        step_tokens = max(chunk_tokens, context_length * has_whole_prompts)
        page_count = _gpu_page_count(config, checkpoint, plan, draft, parallelism, step_tokens, workers, gpu_sharers)
    else:
        page_count = _page_count(config, checkpoint, plan, draft, chunk_tokens, workers, local_shards)
    pool, state = plan.pool_of(page_count), plan.state_shape
    if state and not state.is_recurrent and (room_tokens := state.longest_step(pool.state_count)) >= page_size:
        chunk_tokens = min(chunk_tokens, room_tokens)  # so that the attention window can slide within the pool
    max_running_requests = config.max_running_requests or min(_MAX_RUNNING_REQUESTS, page_count)
    return Sizes(
        parallelism=parallelism,
        pool=pool,
        state_shape=state,
        pool_tokens=page_count * page_size,
        threads=threads,
        context_length=context_length,
        max_running_requests=max_running_requests,
        chunk_tokens=min(chunk_tokens, page_count * page_size),
        graph_rows=0 if has_whole_prompts else _graph_rows(config, checkpoint, max_running_requests),
        has_whole_prompts=has_whole_prompts,
        draft=draft,
        cost_shape=cost_shape(config, checkpoint, plan.layout),
    )


def _graph_rows(config: EngineConfig, checkpoint: Checkpoint, max_running_requests: int) -> int:
    if config.attention_backend != "triton" or config.disable_cuda_graph or config.enable_dp_attention:
        return 0
    rows_each = (config.speculative_num_draft_tokens or DRAFT_TOKENS) if speculates(config, checkpoint) else 1
    return min(config.cuda_graph_max_bs or _GRAPH_ROWS, max_running_requests * rows_each)


def _weight_bytes(config: EngineConfig, checkpoint: Checkpoint, workers: int, shards: list[Shard]) -> int:
    """The weight memory for these shards of all workers. The cpu backend shares unsharded weights if it can."""
    part = checkpoint.model.part(shards[0])
    if config.backend == "torch":
        return workers * len(shards) * device_weight_bytes(config, checkpoint, part)
    is_whole = shards[0].sizes.rank_count == 1 and config.numa_node in ((), UNBOUND)  # NUMA nodes share no copy
    weights, reader = weights_of(part), checkpoint.reader()
    rounding = quantizing(reader, config.quantization)
    stages = checkpoint.vision.stages if checkpoint.vision else ()
    encoder = {weight for stage in stages for weight in weights_of(stage)}
    shard_bytes = sum(packed_bytes(reader if weight in encoder else rounding, weight) for weight in weights)
    return shard_bytes * (1 if is_whole and can_share_huge_pages() else workers * len(shards))


def _expert_message_bytes(config: EngineConfig, checkpoint: Checkpoint, chunk_tokens: int, shards: list[Shard]) -> int:
    """Ranks with other experts exchange the result of every choice, in two slots. Across hosts, each has a copy."""
    sizes, model = shards[0].sizes, checkpoint.model
    if config.backend != "cpu" or (sizes.expert == 1 and not sizes.shares_experts):
        return 0
    choices = chunk_tokens * (sizes.data if sizes.shares_experts else 1) * model.experts_per_token
    copies = len(shards) if config.nnodes > 1 else len(shards) // sizes.expert_ranks
    return copies * 2 * choices * model.hidden_size * VALUE_BYTES["float32"]


def _page_count(
    config: EngineConfig,
    checkpoint: Checkpoint,
    plan: PoolPlan,
    draft: DraftPlan | None,
    chunk_tokens: int,
    workers: int,
    shards: list[Shard],
) -> int:
    """The KV pool's size in this host's memory. Other nodes are assumed to have as much."""
    available_bytes, page_size = machine.available_memory_bytes(), config.page_size
    needed_bytes = _weight_bytes(config, checkpoint, workers, shards) + workers * len(shards) * _PROCESS_BYTES
    needed_bytes += workers * host_tier_bytes(config, 0, 1 / config.nnodes)
    needed_bytes += workers * encoder_working_bytes(checkpoint.model)
    needed_bytes += workers * _expert_message_bytes(config, checkpoint, chunk_tokens, shards)
    replicas, draft_bytes = shards[0].sizes.data, 0  # each replica has a draft model
    if draft:
        draft_bytes = _weight_bytes(draft.config, draft.checkpoint, workers * replicas, Parallelism().shards())
    needed_bytes += draft_bytes
    spare_bytes = (available_bytes - needed_bytes) // workers
    layouts = [shard.layout(plan.layout) for shard in shards]

    def bytes_for(pages: int) -> int:
        pool = plan.pool_of(pages)
        pool_bytes = sum(replace(pool, pages=layout).size_bytes for layout in layouts)
        draft_pool_bytes = replicas * draft.pool_of(pages).size_bytes if draft else 0
        return pool_bytes + draft_pool_bytes + (0 if config.hicache_size else host_tier_bytes(config, pool_bytes, 1))

    def pages_within(size_bytes: float) -> int:
        return _max_pages(size_bytes, bytes_for)

    if not pages_within(spare_bytes) and draft and needed_bytes - draft_bytes < available_bytes:
        raise SetupError(
            f"the draft model {config.speculative_draft_model_path} needs {draft_bytes / 1e9:.1f} GB of memory, and "
            f"{(available_bytes - needed_bytes + draft_bytes) / 1e9:.1f} GB is left for it; choose a smaller one, or "
            "pass --speculative-draft-model-quantization"
        )
    if not pages_within(spare_bytes):
        raise SetupError(
            f"the model needs {needed_bytes / 1e9:.1f} GB of memory and {available_bytes / 1e9:.1f} GB is "
            f"available; choose a smaller model{', run fewer workers' * (workers > 1)}"
            f"{', a smaller --hicache-size' * bool(config.hicache_size)} or free some memory"
        )
    if config.max_total_tokens is None:
        for_one_context = min(plan.sequence_pages, pages_within(_MAX_POOL_SHARE * spare_bytes))
        wanted_pages = max(pages_within(_POOL_SHARE * spare_bytes), for_one_context, 1)
        return min(wanted_pages, _useful_pages(config, plan))
    return _requested_pages(config.max_total_tokens, page_size, pages_within(spare_bytes), bytes_for)


def _gpu_page_count(
    config: EngineConfig,
    checkpoint: Checkpoint,
    plan: PoolPlan,
    draft: DraftPlan | None,
    parallelism: Parallelism,
    chunk_tokens: int,
    workers: int,
    sharers: int,
) -> int:
    """The KV pool's size that fits the fullest of this host's GPUs. Other nodes are assumed to have as much."""
    local_count, requests = (
        parallelism.rank_count // config.nnodes,
        config.max_running_requests or _MAX_RUNNING_REQUESTS,
    )
    memory = gpus.measure_memory(range(config.base_gpu_id, config.base_gpu_id + local_count))
    free_bytes, total_bytes = map(min, zip(*memory, strict=True))
    stages = [Shard(parallelism, stage=stage) for stage in range(parallelism.pipeline)]

    rows = chunk_tokens + requests, _graph_rows(config, checkpoint, requests)
    draft_needs = needs_of(draft.config, draft.checkpoint, Shard(), *rows) if draft else MemoryNeeds(0, 0)

    def bytes_for(pages: int) -> int:
        pool_bytes = max(replace(plan.pool_of(pages), pages=stage.layout(plan.layout)).size_bytes for stage in stages)
        draft_bytes = draft_needs.weight_bytes + draft.pool_of(pages).size_bytes if draft else 0
        return pool_bytes + parallelism.data * draft_bytes

    def room_bytes(stage: Shard) -> int:
        needs = needs_of(config, checkpoint, stage, *rows)
        needs = replace(needs, working_bytes=needs.working_bytes + parallelism.data * draft_needs.working_bytes)
        return pool_room_bytes(needs, free_bytes, total_bytes, config.mem_fraction_static or 1, sharers)

    def host_bytes_for(pages: int) -> int:
        return host_tier_bytes(config, local_count * bytes_for(pages), 1 / config.nnodes)

    if not (most_pages := _max_pages(min(map(room_bytes, stages)), bytes_for)):
        raise SetupError(
            "the GPU has no room for a KV pool; free its memory, or raise --mem-fraction-static"
            + f", or leave out the draft model {config.speculative_draft_model_path}" * bool(draft)
        )
    if host_bytes_for(1):
        host_bytes = machine.available_memory_bytes() // workers - local_count * _GPU_PROCESS_BYTES
        if not (most_pages := min(most_pages, _max_pages(_MAX_POOL_SHARE * host_bytes, host_bytes_for))):
            raise SetupError("this host's memory has no room for the host tier; pass a smaller --hicache-size")
    if config.max_total_tokens is None:
        return min(most_pages, _useful_pages(config, plan))
    return _requested_pages(config.max_total_tokens, config.page_size, most_pages, bytes_for)


def _max_pages(size_bytes: float, bytes_for: Callable[[int], int]) -> int:
    return bisect_right(range(1, 2**31), size_bytes, key=bytes_for)


def _useful_pages(config: EngineConfig, plan: PoolPlan) -> int:
    # State pages are a share of the pool, so a pool cut down to --max-running-requests would have too few.
    requests = None if plan.state_shape else config.max_running_requests
    return plan.context_pages * (requests or _MAX_RUNNING_REQUESTS)


def _requested_pages(tokens: int, page_size: int, most_pages: int, bytes_for: Callable[[int], int]) -> int:
    if (page_count := tokens // page_size) == 0:
        raise SetupError(f"--max-total-tokens {tokens} is less than one page; pass at least {page_size}")
    if page_count > most_pages:
        raise SetupError(
            f"--max-total-tokens {tokens} needs {bytes_for(page_count) / 1e9:.1f} "
            f"GB of memory, more than is available; pass at most {most_pages * page_size}"
        )
    return page_count
