"""Validates the hierarchical cache's flags, and derives the host tier's size and the write policy."""

import msgspec

from baton.config import EngineConfig, Role, flag_name
from baton.core.tiers import WritePolicy
from baton.errors import SetupError
from baton.storage.selection import check_store

GB = 10**9

_OFFLOAD = "disaggregation_decode_enable_offload_kvcache"
_DEFAULT_HICACHE_RATIO = 2.0


def check_tiers(config: EngineConfig) -> None:
    given = [
        field.name
        for field in msgspec.structs.fields(config)
        if field.name.startswith(("hicache_", _OFFLOAD)) and getattr(config, field.name) != field.default
    ]
    if given and not config.enable_hierarchical_cache:
        raise SetupError(f"{flag_name(given[0])} does nothing without --enable-hierarchical-cache; pass that too")
    if config.enable_hierarchical_cache and config.disable_radix_cache:
        raise SetupError(
            "--enable-hierarchical-cache needs the prefix cache, which --disable-radix-cache turns off; pass one"
        )
    if backend := config.storage_backend:
        check_store(backend, config.hicache_storage_path)
    elif useless := [name for name in given if name in (_OFFLOAD, "hicache_allow_other_numerics")]:
        raise SetupError(f"{flag_name(useless[0])} does nothing without storage; pass a --hicache-storage-backend")


def host_tier_bytes(config: EngineConfig, pool_bytes: int, share: float) -> int:
    """The host tier's size for some ranks, given their pools' size and their `share` of the worker's ranks."""
    if config.hicache_size:
        return int(config.hicache_size * GB * share)
    # With a storage tier there is no host tier by default, since a CPU pool is in host memory already.
    default_ratio = _DEFAULT_HICACHE_RATIO if config.enable_hierarchical_cache and not config.storage_backend else 0
    return int((config.hicache_ratio or default_ratio) * pool_bytes)


def write_policy(config: EngineConfig, role: Role) -> WritePolicy | None:
    if role != "decode":
        return config.hicache_write_policy
    return "write_through" if config.disaggregation_decode_enable_offload_kvcache else None
