"""NIXL over UCX. Each link has an agent of its own, so agents need no locks and a peer's failure stays its own."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from baton.errors import SetupError
from baton.memory.pool_bytes import PoolBytes
from baton.runtime import net
from baton.transport.library import LibraryError, RemoteCopy, address_of, gpu_index_of, use_on_this_thread


class Nixl:
    name = "nixl"

    def __init__(self, memory: PoolBytes, host: str, devices: str | None) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        if devices == "none":
            os.environ.setdefault("UCX_TLS", "^ib")
        if devices and devices != "none":  # UCX names a device together with its port
            os.environ["UCX_NET_DEVICES"] = ",".join(
                name if ":" in name else f"{name}:1" for name in devices.split(",")
            )
        elif net.is_loopback(host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        self._memory = memory
        try:
            self.open_endpoint().close()
        except LibraryError as error:
            raise SetupError(f"NIXL cannot start ({error}); check --disaggregation-ib-device and UCX_TLS") from None

    def open_endpoint(self) -> "_Agent":
        return _Agent(self._memory)


class _Agent:
    def __init__(self, memory: PoolBytes) -> None:
        self._peer: bytes | None = None
        self._kind, self._device = _segment(gpu_index_of(memory))
        with _as_library_error():
            from nixl import nixl_agent, nixl_agent_config

            use_on_this_thread(memory)
            # NIXL's progress thread spins even when idle, so `progress` does its job while a receive region is open.
            config = nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False, backends=["UCX"])
            self._agent = nixl_agent(f"baton-{secrets.token_hex(8)}", config)
            self._agent.register_memory([(address_of(memory), len(memory), self._device, "")], self._kind)
            self.contact: bytes = self._agent.get_agent_metadata()

    def progress(self) -> None:
        self._agent.get_new_notifs()

    def start_write(self, contact: bytes, gpu_index: int | None, copies: list[RemoteCopy]) -> Callable[[], bool]:
        agent = self._agent
        kind, device = _segment(gpu_index)
        sources = np.array([(copy.source_address, copy.size_bytes, self._device) for copy in copies], np.uint64)
        targets = np.array([(copy.target_address, copy.size_bytes, device) for copy in copies], np.uint64)
        with _as_library_error():
            self._peer = self._peer or agent.add_remote_agent(contact)
            handle = agent.initialize_xfer(
                "WRITE", agent.get_xfer_descs(sources, self._kind), agent.get_xfer_descs(targets, kind), self._peer
            )
            agent.transfer(handle)

        def is_done() -> bool:
            with _as_library_error():
                state = agent.check_xfer_state(handle)
                if state == "PROC":
                    return False
                handle.release()
            if state != "DONE":
                raise LibraryError(f"the transfer ended in state {state}")
            return True

        return is_done

    def close(self) -> None:
        del self._agent


def _segment(gpu_index: int | None) -> tuple[str, int]:
    """NIXL's kind of memory and device id."""
    return ("DRAM", 0) if gpu_index is None else ("VRAM", gpu_index)


@contextmanager
def _as_library_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no base class of their own
        raise LibraryError(str(error) or type(error).__name__) from None
