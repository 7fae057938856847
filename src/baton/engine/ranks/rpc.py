"""RPC between the leader and a follower: calls to the methods of objects in the other process.

A plain method is called without waiting, and a coroutine gives its result or error back. Calls start in the order in
which they were made. Arguments and results are decoded as the types that the method declares, and as nothing else.
"""

import asyncio
import inspect
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple, TypeVar, cast, get_type_hints

import msgspec
from msgspec import Raw, Struct

from baton.errors import RequestError, SetupError
from baton.runtime.tasks import Tasks
from baton.transport.channel import Channel, ChannelError

Target = TypeVar("Target")

_ERRORS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (SetupError, RequestError, ChannelError)}
_encode = msgspec.msgpack.Encoder(enc_hook=list).encode  # arrays and ranges


class _RpcCall(Struct, tag=True, array_like=True):
    number: int
    target: str
    method: str
    arguments: Raw


class _RpcResult(Struct, tag=True, array_like=True):
    number: int
    value: Raw


class _RpcError(Struct, tag=True, array_like=True):
    number: int
    kind: str
    message: str


class _RpcHeartbeat(Struct, tag=True, array_like=True):
    pass


class _Signature(NamedTuple):
    is_awaited: bool
    arguments: "msgspec.msgpack.Decoder[Any]"
    result: "msgspec.msgpack.Decoder[Any]"


@cache
def _signature(kind: type, method: str) -> _Signature:
    function = getattr(kind, method)
    hints = get_type_hints(function)
    result = msgspec.msgpack.Decoder(hints.pop("return"))
    arguments = tuple.__class_getitem__(tuple(hints.values()))
    return _Signature(inspect.iscoroutinefunction(function), msgspec.msgpack.Decoder(arguments), result)


class RpcConnection:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._targets: dict[str, object] = {}
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[_RpcResult | _RpcError]] = {}
        self._tasks = Tasks(on_error=lambda error: channel.close(f"a call failed: {error!r}"))

    def offer(self, target: object) -> None:
        """Let the other end call the public methods of `target`."""
        self._targets[type(target).__name__] = target

    def proxy(self, kind: type[Target]) -> Target:
        """The other end's object of this class. Its methods take positional arguments only."""
        return cast(Target, _RpcProxy(partial(self._call, kind)))

    async def run(self) -> str:
        """Serve calls until the connection is lost, and say why it was."""
        decoder = msgspec.msgpack.Decoder(_RpcCall | _RpcResult | _RpcError | _RpcHeartbeat)
        reason = "the connection was closed"
        self._tasks.spawn(self.channel.keep_alive(_RpcHeartbeat()))
        try:
            while True:
                match message := await self.channel.receive(decoder):
                    case _RpcCall():
                        self._serve(message)
                    case _RpcResult() | _RpcError() if message.number in self._awaited:
                        self._awaited[message.number].set_result(message)
        except ChannelError as error:
            reason = str(error)
        except Exception as error:
            reason = f"a call failed: {error!r}"
        finally:
            self.channel.close(reason)
            self._tasks.cancel()
        return reason

    def _call(self, kind: type, method: str, *arguments: object) -> Any:
        signature, number = _signature(kind, method), next(self._numbers)
        self.channel.send(_RpcCall(number, kind.__name__, method, Raw(_encode(arguments))))
        if not signature.is_awaited:
            return None
        self._awaited[number] = asyncio.get_running_loop().create_future()
        return self._result(number, signature)

    async def _result(self, number: int, signature: _Signature) -> Any:
        reply = self._awaited[number]
        try:
            await self.channel.wait_for(reply)
        except ChannelError:
            if not reply.done():  # a reply may arrive just before the connection closes
                raise
        finally:
            del self._awaited[number]
        if isinstance(outcome := reply.result(), _RpcError):
            raise _ERRORS[outcome.kind](outcome.message)
        return signature.result.decode(outcome.value)

    def _serve(self, call: _RpcCall) -> None:
        target = self._targets[call.target]
        if call.method.startswith("_"):
            raise ChannelError("the peer called a private method")
        signature = _signature(cast(type, type(target)), call.method)
        outcome = getattr(target, call.method)(*signature.arguments.decode(call.arguments))
        if signature.is_awaited:
            self._tasks.spawn(self._answer(call.number, outcome))

    async def _answer(self, number: int, outcome: Any) -> None:
        try:
            self.channel.send(_RpcResult(number, Raw(_encode(await outcome))))
        except tuple(_ERRORS.values()) as error:
            self.channel.send(_RpcError(number, type(error).__name__, str(error)))


class _RpcProxy:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)
