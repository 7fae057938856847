"""Forwards a link's messages between hosts over gloo. The native ops still do all sums, so results are identical."""

import logging
import threading

import torch

from baton.backends.cpu import _native
from baton.backends.distributed import ProcessGroup
from baton.backends.groups import Group
from baton.memory.allocation import Memory

logger = logging.getLogger(__name__)


class LinkForwarder:
    """Runs on its own thread, so that kernel threads never need the GIL."""

    def __init__(self, group: Group, memory: Memory, shape: _native.LinkShape, is_pipe: bool) -> None:
        self.link = _native.GroupLink(memory, shape, group.member)
        self._memory = torch.from_numpy(memory)
        self._shape = shape
        self._is_pipe = is_pipe
        self._is_closing = False
        self._group = ProcessGroup(group)
        self._thread = threading.Thread(target=self._run, name="baton-forwarder", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        self.link.close()
        self._group.close()
        self._thread.join()

    def _run(self) -> None:
        torch.set_num_threads(1)  # leave the cores to the kernels
        try:
            while message := self.link.next_to_forward():
                self._forward(*message)
                self.link.finish_forward()
        except RuntimeError as error:
            if not self._is_closing:
                logger.warning("an exchange between ranks failed: %s", error)
        finally:
            self.link.close()
            self._group.close()

    def _forward(self, slot: int, floats: int) -> None:
        group = self._group
        size_bytes = max(floats, 1) * torch.float32.itemsize  # gloo would not wait for an empty message
        starts_bytes = (self._shape.slot_start_bytes(slot, member) for member in range(group.size))
        messages = [self._memory[start : start + size_bytes] for start in starts_bytes]
        if not self._is_pipe:
            group.all_gather(messages, messages[group.member])
        elif group.member == 0:
            group.finish(group.start_send(messages[0]))
        else:
            group.receive(messages[0])
