"""The typed events of an answer. The parser makes them, and each API only converts them."""

from msgspec import Struct


class Text(Struct, frozen=True):
    text: str


class Reasoning(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    name: str


class Arguments(Struct, frozen=True):
    """A piece of the open call's arguments. The pieces of a complete call join to a valid JSON object."""

    text: str


class BlockEnd(Struct, frozen=True):
    """The open call or reasoning is complete. One that is cut off has no such event."""


Event = Text | Reasoning | CallStart | Arguments | BlockEnd
