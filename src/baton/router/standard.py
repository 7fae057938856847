"""What every worker must have, as far as that has been set through the router, and the orders that lead to it."""

from collections.abc import Iterable
from typing import NamedTuple

from baton.router.member import Holdings
from baton.router.orders import Order

_MAX_KEPT_PUSHES = 512  # each is an open file
_MAX_KEPT_BYTES = 32 * 2**30
_MAX_UNLOADED_NAMES = 4096
_MAX_EARLIER_WEIGHTS = 65536


class Weights(NamedTuple):
    digest: str
    version: str


class Adapter(NamedTuple):
    digest: str
    order: Order  # that loads it


class _Push(NamedTuple):
    order: Order
    names: frozenset[str]  # of the tensors that no later update has replaced; empty if they are not known
    size_bytes: int


class Standard:
    def __init__(self) -> None:
        self.revision = 0  # counts the changes
        self.weights: Weights | None = None
        self.checkpoint: Order | None = None  # the last update from disk
        self.adapters: dict[str, Adapter] = {}
        self.released: frozenset[str] | None = None
        self.is_paused: bool | None = None
        self._unloaded: dict[str, None] = {}  # names, oldest first
        self._launch_weights: set[str | None] = set()
        self._earlier_weights: dict[str, None] = {}  # digests, oldest first
        self._pushes: list[_Push] = []

    def covers(self, holdings: Holdings) -> bool:
        """Whether the updates apply to it. One that was started with unknown weights has another model instead."""
        if not self.weights:
            return False
        launch = holdings.launch_weights
        return (
            launch is None
            or launch in self._launch_weights
            or launch in self._earlier_weights
            or holdings.weights[0] in self._earlier_weights
        )

    def lacks_weights(self, holdings: Holdings) -> bool:
        return holdings.weights != self.weights and self.covers(holdings)

    def lag_of(self, holdings: Holdings, *, may_lack_adapters: bool = False) -> str | None:
        if self.weights and self.lacks_weights(holdings):
            own = Weights(*holdings.weights)
            return (
                f"it has weights {own.digest[:12]} (version {own.version!r}), "
                f"and the current ones are {self.weights.digest[:12]} (version {self.weights.version!r})"
            )
        for name in self.stale_adapters(holdings):
            if name in self._unloaded:
                return f"it has the adapter {name!r}, which has been unloaded"
            if name in holdings.adapters or not may_lack_adapters:
                return f"it lacks the current adapter {name!r}"
        if self.released is not None and holdings.released != self.released:
            return "it has missed a release or resumption of memory"
        return None

    def stale_adapters(self, holdings: Holdings) -> list[str]:
        unwanted = [name for name in holdings.adapters if name in self._unloaded]
        return unwanted + [name for name, each in self.adapters.items() if holdings.adapters.get(name) != each.digest]

    def has_set_adapter(self, name: str) -> bool:
        return name in self.adapters or name in self._unloaded

    def set_adapter(self, name: str, adapter: Adapter | None) -> None:
        """None: it has been unloaded."""
        self.adapters.pop(name, None)
        self._unloaded.pop(name, None)
        if adapter:
            self.adapters[name] = adapter
        else:
            _remember(self._unloaded, name, _MAX_UNLOADED_NAMES)
        self.revision += 1

    def set_weights(self, weights: Weights, earlier: Iterable[Holdings]) -> None:
        """`earlier` is what the workers in rotation had before."""
        for holdings in earlier:
            self._launch_weights.add(holdings.launch_weights)
            _remember(self._earlier_weights, holdings.weights[0], _MAX_EARLIER_WEIGHTS)
        _remember(self._earlier_weights, weights.digest, _MAX_EARLIER_WEIGHTS)
        self.weights = weights
        self.revision += 1

    def forget_weights(self) -> None:
        """For when another model has taken over."""
        self.forget_pushes()
        self._launch_weights.clear()
        self._earlier_weights.clear()
        self.weights = self.checkpoint = None
        self.revision += 1

    def weight_orders(self) -> list[Order]:
        """What is kept of the updates. Only the digest that they lead to tells whether it is enough."""
        assert self.weights
        orders = filter(None, [self.checkpoint, *(push.order for push in self._pushes)])
        return [order.with_fields(weight_version=self.weights.version) for order in orders]

    def keep_checkpoint(self, order: Order) -> None:
        self.forget_pushes()
        self.checkpoint = order

    def keep_push(self, order: Order, names: frozenset[str], size_bytes: int) -> None:
        """Takes over the order's spool."""
        self.note_replaced(names)
        self._pushes.append(_Push(order, names, size_bytes))
        while len(self._pushes) > _MAX_KEPT_PUSHES or sum(push.size_bytes for push in self._pushes) > _MAX_KEPT_BYTES:
            self._pushes.pop(0).order.close()

    def note_replaced(self, names: frozenset[str]) -> None:
        """So a trainer that pushes the same tensors at each step costs the room of one step."""
        earlier, self._pushes = self._pushes, []
        for push in earlier:
            if push.names and push.names <= names:
                push.order.close()
            else:
                self._pushes.append(push._replace(names=push.names - names))

    def is_keeping(self, order: Order) -> bool:
        return any(push.order is order for push in self._pushes)

    def forget_pushes(self) -> None:
        while self._pushes:
            self._pushes.pop().order.close()


def _remember(keys: dict[str, None], key: str, limit: int) -> None:
    keys[key] = None
    if len(keys) > limit:
        del keys[next(iter(keys))]
