"""Sets up each process group's link: the memory through which its collectives run. See csrc/link.h."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.util import find_spec

from baton.backends.cpu import _native
from baton.backends.groups import SEND_AHEAD_STEPS, GroupName, Groups
from baton.errors import SetupError
from baton.memory.allocation import map_file, reserve


@dataclass(frozen=True)
class LinkSpec:
    """The group that a collective op uses, and the most floats that it sends per row."""

    group: GroupName
    row_floats: int


def join_groups(
    groups: Groups, uses: Iterable[LinkSpec], max_rows: int, stack: ExitStack
) -> dict[str, _native.GroupLink]:
    """A link for each group that an op uses. They close with `stack`."""
    widest = {use.group: use.row_floats for use in sorted(uses, key=lambda use: use.row_floats)}
    links: dict[str, _native.GroupLink] = {}
    for name, group in groups._asdict().items():
        if name not in widest:
            continue
        is_pipe = name in ("upstream", "downstream")
        shape = _native.LinkShape(group.size, SEND_AHEAD_STEPS if is_pipe else 0, widest[name] * max_rows)
        if group.descriptor is not None:
            os.ftruncate(group.descriptor, shape.size_bytes)
            links[name] = _native.GroupLink(map_file(group.descriptor, shape.size_bytes), shape, group.member)
            stack.callback(links[name].close)
            continue
        if find_spec("torch") is None:
            raise SetupError('Ranks on several hosts need PyTorch. In a clone of Baton, run: pip install ".[torch]"')
        from baton.backends.cpu.forwarder import LinkForwarder

        memory = reserve(shape.size_bytes, "messages between ranks")
        links[name] = stack.enter_context(closing(LinkForwarder(group, memory, shape, is_pipe))).link
    return links
