"""The prefill side of pairing: starts the ranks' listeners, and the bootstrap service that lists them."""

from collections.abc import Mapping
from contextlib import AsyncExitStack

from baton.config import Role
from baton.engine.disagg import bootstrap
from baton.engine.disagg.kv_transfer import KVTransfer
from baton.engine.disagg.peer_settings import PeerSettings
from baton.http import server
from baton.layout.parallel import Shard
from baton.runtime import net
from baton.runtime.tasks import all_of


class PeerListener:
    def __init__(self, kv_transfers: Mapping[Shard, KVTransfer], settings: PeerSettings, page_size: int) -> None:
        self.bootstrap_port = settings.role.disaggregation_bootstrap_port
        self._kv_transfers = kv_transfers
        self._settings = settings
        self._page_size = page_size
        self._service: AsyncExitStack | None = None

    async def prepare_for(self, role: Role) -> None:
        """Start what `role` needs, at launch or on a change of role. What an earlier role started keeps running."""
        settings = self._settings
        settings.check(role)
        if role != "prefill" or self._service is not None:
            await all_of(each.prepare_for(role) for each in self._kv_transfers.values())
            return
        async with AsyncExitStack() as stack:  # so that a change of role that fails leaves the port free
            sock = stack.enter_context(net.bind(settings.host, self.bootstrap_port, "--disaggregation-bootstrap-port"))
            addresses = await all_of(each.prepare_for(role) for each in self._kv_transfers.values())
            ranks = [
                bootstrap.Registration(
                    *address,
                    attn_tp_size=shard.sizes.tensor,
                    attn_tp_rank=shard.index,
                    attn_dp_size=shard.sizes.data,
                    attn_dp_rank=shard.replica,
                    pp_size=shard.sizes.pipeline,
                    pp_rank=shard.stage,
                    page_size=self._page_size,
                )
                for shard, address in zip(self._kv_transfers, addresses, strict=True)
                if address
            ]
            service = bootstrap.BootstrapService(ranks, settings.cluster_key)
            await stack.enter_async_context(server.serving(service.app(), sock))
            self.bootstrap_port = sock.getsockname()[1]
            self._service = stack.pop_all()

    async def close(self) -> None:
        if self._service is not None:
            await self._service.aclose()
