"""The options for the tiers beyond the pool: their checks, and what follows from them."""

import msgspec

from baton.config import EngineConfig, Role, flag_name
from baton.core.tiers import WritePolicy
from baton.errors import SetupError
from baton.storage.selection import check_store

GB = 10**9

_OFFLOAD = "disaggregation_decode_enable_offload_kvcache"
_HOST_POOLS = 2.0


def check_tiers(config: EngineConfig) -> None:
    given = [
        field.name
        for field in msgspec.structs.fields(config)
        if field.name.startswith(("hicache_", _OFFLOAD)) and getattr(config, field.name) != field.default
    ]
    if given and not config.enable_hierarchical_cache:
        raise SetupError(f"{flag_name(given[0])} does nothing without --enable-hierarchical-cache; pass that too")
    if config.enable_hierarchical_cache and config.disable_radix_cache:
        raise SetupError("--enable-hierarchical-cache extends the cache that --disable-radix-cache ends; pass one")
    if backend := config.storage_backend:
        check_store(backend, config.hicache_storage_path)
    elif useless := [name for name in given if name in (_OFFLOAD, "hicache_allow_other_numerics")]:
        raise SetupError(f"{flag_name(useless[0])} does nothing without storage; pass a --hicache-storage-backend")


def host_tier_bytes(config: EngineConfig, pool_bytes: int, share: float) -> int:
    """For ranks whose pools have `pool_bytes`, and who are `share` of the worker's."""
    if config.hicache_size:
        return int(config.hicache_size * GB * share)
    # The pool is in host memory itself, so storage has no need of a second copy.
    usual_pools = _HOST_POOLS if config.enable_hierarchical_cache and not config.storage_backend else 0
    return int((config.hicache_ratio or usual_pools) * pool_bytes)


def write_policy(config: EngineConfig, role: Role) -> WritePolicy | None:
    if role != "decode":
        return config.hicache_write_policy
    return "write_through" if config.disaggregation_decode_enable_offload_kvcache else None
