"""The prefill side's part in making a pairing: the ranks' listeners, and the service that says where they are."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from baton.config import Role
from baton.engine.disagg import bootstrap
from baton.engine.disagg.link import Hello, Link
from baton.engine.disagg.peer_settings import PeerSettings
from baton.engine.ranks.executor import Executor
from baton.http import server
from baton.runtime import net
from baton.runtime.tasks import all_of


class PeerListener:
    def __init__(
        self, executor: Executor, hello: Hello, settings: PeerSettings, page_size: int, on_link: Callable[[Link], None]
    ) -> None:
        self.bootstrap_port = settings.role.disaggregation_bootstrap_port
        self._handles = executor.handles
        self._settings = settings
        self._page_size = page_size
        self._service: AsyncExitStack | None = None
        for handle in executor.handles:
            handle.kv_transfer.introduce(hello)
        executor.handles[0].kv_transfer.on_control_link = on_link

    async def prepare_for(self, role: Role) -> None:
        """Get ready to play `role`, at the start or later. What an earlier role needed stays."""
        settings = self._settings
        settings.check(role)
        if role != "prefill" or self._service is not None:
            await all_of(handle.kv_transfer.prepare_for(role) for handle in self._handles)
            return
        async with AsyncExitStack() as stack:  # so that a change of role that fails leaves the port free
            sock = stack.enter_context(net.bind(settings.host, self.bootstrap_port, "--disaggregation-bootstrap-port"))
            addresses = await all_of(handle.kv_transfer.prepare_for(role) for handle in self._handles)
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
                for shard, address in zip((handle.shard for handle in self._handles), addresses, strict=True)
                if address
            ]
            service = bootstrap.BootstrapService(ranks, settings.cluster_key)
            await stack.enter_async_context(server.serving(service.app(), sock))
            self.bootstrap_port = sock.getsockname()[1]
            self._service = stack.pop_all()

    async def close(self) -> None:
        if self._service is not None:
            await self._service.aclose()
