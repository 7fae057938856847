"""Mooncake's transfer engine, with no metadata server: the link carries the peer's name."""

import logging
import os
from collections.abc import Callable
from importlib.metadata import distributions
from typing import Self

from baton.errors import SetupError
from baton.memory.pool_bytes import PoolBytes
from baton.runtime import net
from baton.transport.library import LibraryError, RemoteCopy, address_of, gpu_index_of, use_on_this_thread

logger = logging.getLogger(__name__)

_PENDING, _DONE = 0, 1
_TRANSFER_TIMEOUT_S = 3600
_BUILD_WITHOUT_CUDA = "mooncake-transfer-engine-non-cuda"


class Mooncake:
    """One engine serves every link, so this is its own endpoint."""

    name = "mooncake"
    progress = None  # Mooncake has its own progress threads

    def __init__(self, memory: PoolBytes, host: str, devices: str | None) -> None:
        if gpu_index_of(memory) is not None and any(distributions(name=_BUILD_WITHOUT_CUDA)):
            raise SetupError(
                "this build of Mooncake cannot reach a KV pool on a GPU; run: "
                f"pip uninstall {_BUILD_WITHOUT_CUDA} && pip install {_build_with_cuda()}"
            )
        use_on_this_thread(memory)
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        os.environ.setdefault("MC_DISABLE_METACACHE", "1")  # a restarted peer may come back on the same port
        # A write that times out in Mooncake may still land later, so make it wait for a frozen peer.
        for name in ("MC_TCP_STATUS_TIMEOUT_SEC", "MC_TCP_PROGRESS_TIMEOUT_SEC"):
            os.environ.setdefault(name, str(_TRANSFER_TIMEOUT_S))
        if devices == "none":
            os.environ["MC_FORCE_TCP"], devices = "1", None
        if ":" in host:
            os.environ.setdefault("MC_USE_IPV6", "1")
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise SetupError(f"Mooncake does not load ({error}); it needs libibverbs1, libnuma1 and libcurl4") from None
        self._memory = memory  # kept mapped for as long as peers can write to it
        self._engine = TransferEngine()
        # Mooncake looks for RDMA devices itself, and takes TCP if there are none.
        if self._engine.initialize(net.host_and_port(host, 0), "P2PHANDSHAKE", "rdma", devices or ""):
            raise SetupError("Mooncake cannot start; check --disaggregation-ib-device, or give it none for TCP")
        if self._engine.register_memory(address_of(memory), len(memory)):
            raise SetupError("Mooncake cannot register the KV pool; raise `ulimit -l`, or lower --max-total-tokens")
        self.contact = net.host_and_port(host, self._engine.get_rpc_port()).encode()
        logger.warning(
            "Mooncake listens on all interfaces and asks for no key: whoever reaches its two ports can read and "
            "write the KV pool, so keep this worker behind a firewall"
        )

    def open_endpoint(self) -> Self:
        use_on_this_thread(self._memory)
        return self

    def start_write(self, contact: bytes, gpu_index: int | None, copies: list[RemoteCopy]) -> Callable[[], bool]:
        # One submission for each copy, because Mooncake's poll of a batch looks only at its first.
        peer = contact.decode(errors="replace")
        pending = []
        for copy in copies:
            pending.append(self._engine.transfer_submit_write(peer, *copy))
            if pending[-1] in (0, 2**64 - 1):
                raise LibraryError(f"cannot reach {peer}")

        def is_done() -> bool:
            while pending:
                status = self._engine.transfer_check_status(pending[-1])
                if status == _PENDING:
                    return False
                if status != _DONE:
                    raise LibraryError(f"status {status} from {peer}")
                pending.pop()
            return True

        return is_done

    def close(self) -> None:
        """The engine stays, for the other links."""


def _build_with_cuda() -> str:
    """The package that links the same CUDA as PyTorch."""
    import torch

    major = int((torch.version.cuda or "12").split(".")[0])
    return "mooncake-transfer-engine" + f"-cuda{major}" * (major > 12)
