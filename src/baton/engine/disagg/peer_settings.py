"""The options that govern a worker's links, and the checks that need no model."""

import math
from dataclasses import dataclass, field

from baton.config import Role, RoleConfig, TransferConfig
from baton.engine.disagg.dial_policy import DialPolicy
from baton.errors import SetupError
from baton.runtime import net
from baton.transport.selection import check_backend

_LAST_PORT = 65535


@dataclass(frozen=True)
class PeerSettings:
    host: str = "127.0.0.1"  # the address that the worker listens on
    role: RoleConfig = field(default_factory=RoleConfig)
    transfer: TransferConfig = field(default_factory=TransferConfig)
    cluster_key: str | None = field(default=None, repr=False)
    is_supervised: bool = False  # by `baton up`

    @property
    def backend(self) -> str:
        return self.transfer.disaggregation_transfer_backend

    @property
    def advertised_host(self) -> str:
        return self.role.disaggregation_advertise_host or self.host

    @property
    def missed_beats_allowed(self) -> int:
        """--heartbeat-timeout as a count. A channel sends one heartbeat a second."""
        return math.ceil(self.transfer.heartbeat_timeout)

    @property
    def shares_pool(self) -> bool:
        """Whether peers may map the KV pool. Under `auto`, a worker that turns to prefill later sends over tcp."""
        return self.backend == "shm" or (self.backend == "auto" and self.role.role == "prefill")

    def dial_policy(self) -> DialPolicy:
        return DialPolicy(self.host, self.role.disaggregation_allowed_hosts, self.cluster_key is not None)

    def check(self, role: Role) -> None:
        check_backend(self.backend, self.transfer.disaggregation_ib_device)
        self.dial_policy()
        if role == "unified":
            return
        if self.cluster_key is None and not net.is_loopback(self.host):
            raise SetupError(
                f"a {role} worker on {self.host} is open to other hosts; give every worker a --cluster-key"
            )
        if self.backend == "mooncake" and net.is_wildcard(self.advertised_host):
            raise SetupError("Mooncake must be told this worker's address; pass --disaggregation-advertise-host")

    def check_ports(self, rank_count: int) -> None:
        port = max(self.role.disaggregation_transfer_port, self.role.disaggregation_advertise_port or 0)
        if port + rank_count - 1 > _LAST_PORT:
            raise SetupError(
                f"the {rank_count} ranks take a port each from {port} on, which is too high; pass a lower one"
            )
