"""What every worker must have, as far as that has been set through the router, and the orders that lead to it."""

from typing import NamedTuple

from baton.router.member import Holdings
from baton.router.orders import Order

_MAX_KEPT_PUSHES = 512  # each is an open file
_MAX_KEPT_BYTES = 32 * 2**30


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
        self.adapters: dict[str, Adapter | None] = {}  # None: it has been unloaded
        self.released: frozenset[str] | None = None
        self._checkpoint: Order | None = None
        self._pushes: list[_Push] = []

    def lag_of(self, holdings: Holdings) -> str | None:
        if self.weights and holdings.weights != self.weights:
            own = Weights(*holdings.weights)
            return (
                f"it has weights {own.digest[:12]} (version {own.version!r}), "
                f"and the current ones are {self.weights.digest[:12]} (version {self.weights.version!r})"
            )
        for name in self.stale_adapters(holdings):
            if self.adapters[name] is None:
                return f"it has the adapter {name!r}, which has been unloaded"
            return f"it lacks the current adapter {name!r}"
        if self.released is not None and holdings.released != self.released:
            return "it has missed a release or resumption of memory"
        return None

    def stale_adapters(self, holdings: Holdings) -> list[str]:
        return [name for name, each in self.adapters.items() if holdings.adapters.get(name) != (each and each.digest)]

    def weight_orders(self) -> list[Order]:
        """What is kept of the updates. Only the digest that they lead to tells whether it is enough."""
        assert self.weights
        orders = filter(None, [self._checkpoint, *(push.order for push in self._pushes)])
        return [order.with_fields(weight_version=self.weights.version) for order in orders]

    def keep_checkpoint(self, order: Order) -> None:
        self.forget_pushes()
        self._checkpoint = order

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
