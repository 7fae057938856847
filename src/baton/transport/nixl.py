"""NIXL over UCX. Each link has an agent of its own, so agents need no locks and a peer's failure stays its own."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from baton import net
from baton.errors import SetupError
from baton.transport.library import LibraryError, RemoteCopy, address_of


class Nixl:
    name = "nixl"

    def __init__(self, memory: memoryview, host: str, devices: str | None) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        if devices:  # UCX names a device together with its port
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
    def __init__(self, memory: memoryview) -> None:
        self._peer: bytes | None = None
        with _as_library_error():
            from nixl import nixl_agent, nixl_agent_config

            # NIXL's own progress thread spins even when idle, so `take_in` does its job while a window is open.
            config = nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False, backends=["UCX"])
            self._agent = nixl_agent(f"baton-{secrets.token_hex(8)}", config)
            self._agent.register_memory([(address_of(memory), len(memory), 0, "")], "DRAM")
            self.contact: bytes = self._agent.get_agent_metadata()

    def take_in(self) -> None:
        self._agent.get_new_notifs()

    def start_write(self, contact: bytes, copies: list[RemoteCopy]) -> Callable[[], bool]:
        agent = self._agent
        sources = np.array([(copy.source_address, copy.size_bytes, 0) for copy in copies], np.uint64)
        targets = np.array([(copy.target_address, copy.size_bytes, 0) for copy in copies], np.uint64)
        with _as_library_error():
            self._peer = self._peer or agent.add_remote_agent(contact)
            handle = agent.initialize_xfer(
                "WRITE", agent.get_xfer_descs(sources, "DRAM"), agent.get_xfer_descs(targets, "DRAM"), self._peer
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


@contextmanager
def _as_library_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no base class of their own
        raise LibraryError(str(error) or type(error).__name__) from None
