"""Validates the tensor, pipeline, expert and data parallel sizes against the model, and suggests ones that fit."""

from msgspec.structs import replace

from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig, flag_name
from baton.errors import SetupError
from baton.layout.parallel import IndivisibleError, Parallelism, Shard

_FLAGS = {"tensor": "tp_size", "pipeline": "pp_size", "expert": "ep_size"}
_MAX_SUGGESTED_SIZE = 128


def resolve_parallelism(config: EngineConfig, checkpoint: Checkpoint) -> Parallelism:
    sizes = _from_flags(config)
    for flag, is_given in (("--ep-size", sizes.expert > 1), ("--enable-dp-attention", config.enable_dp_attention)):
        if is_given and not checkpoint.model.has_experts:
            raise SetupError(f"{flag} is for models with experts, and this one has none; use --tp-size or --dp-size")
    if config.node_rank >= config.nnodes:
        raise SetupError(f"--node-rank {config.node_rank} is not below --nnodes {config.nnodes}; count them from 0")
    if (config.nnodes > 1) != (config.dist_init_addr is not None):
        raise SetupError("--nnodes and --dist-init-addr go together; give both, the same on every node")
    if sizes.rank_count % config.nnodes:
        counts = _listed([count for count in range(1, sizes.rank_count + 1) if sizes.rank_count % count == 0])
        raise SetupError(f"--nnodes {config.nnodes} does not divide the {sizes.rank_count} ranks; pass {counts}")
    try:
        _check_divisible(sizes, checkpoint)
    except IndivisibleError as error:
        field = _FLAGS[error.size]
        fitting = [
            size for size in range(1, _MAX_SUGGESTED_SIZE + 1) if _fits(replace(config, **{field: size}), checkpoint)
        ]
        asked = config.layer_ranks if field == "tp_size" else getattr(config, field)
        remedy = f"pass {_listed(fitting)}" if fitting else "pass smaller sizes"
        raise SetupError(f"{flag_name(field)} {asked} cannot share out the model's {error}; {remedy}") from None
    return sizes


def _from_flags(config: EngineConfig) -> Parallelism:
    """The flags mean what they do in SGLang, where data-parallel attention and experts divide the --tp-size ranks."""
    tp_size = config.layer_ranks
    if config.enable_dp_attention and config.dp_size == 1:
        raise SetupError("--enable-dp-attention does nothing with one replica; pass a --dp-size too")
    replicas_within = config.dp_size if config.enable_dp_attention else 1
    for flag, size in (("--ep-size", config.ep_size), ("--dp-size", replicas_within)):
        if tp_size % size:
            raise SetupError(f"{flag} {size} does not divide --tp-size {tp_size}; make that a multiple of it")
    tensor = tp_size // replicas_within
    return Parallelism(tensor, config.pp_size, config.dp_size, config.ep_size, config.enable_dp_attention)


def _check_divisible(sizes: Parallelism, checkpoint: Checkpoint) -> None:
    """If the first rank can take its shard of the model, so can all the others."""
    if sizes.rank_count > 1:
        checkpoint.model.part(Shard(sizes))


def _fits(config: EngineConfig, checkpoint: Checkpoint) -> bool:
    try:
        _check_divisible(_from_flags(config), checkpoint)
    except (IndivisibleError, SetupError):
        return False
    return True


def _listed(sizes: list[int]) -> str:
    if len(sizes) > 3 and sizes == list(range(1, len(sizes) + 1)):
        return f"1 to {len(sizes)}"
    return " or ".join(filter(None, [", ".join(map(str, sizes[:-1])), str(sizes[-1])]))
