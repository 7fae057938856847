"""The state that every worker must have, as set through the router, and the admin calls that lead to it."""

from collections.abc import Iterable
from typing import NamedTuple

from baton.router.fleet.admin_call import AdminCall
from baton.router.fleet.worker_handle import ModelState

_MAX_KEPT_PUSHES = 512  # each is an open file
_MAX_KEPT_BYTES = 32 * 2**30
_MAX_UNLOADED_NAMES = 4096
_MAX_EARLIER_WEIGHTS = 65536


class WeightsVersion(NamedTuple):
    digest: str
    version: str


class DesiredAdapter(NamedTuple):
    digest: str
    call: AdminCall  # the call that loads it


class _Push(NamedTuple):
    """A call to /update_weights_from_tensor, kept for replay."""

    call: AdminCall
    names: frozenset[str]  # the tensors that no later update has replaced; empty if unknown
    size_bytes: int


class DesiredState:
    def __init__(self) -> None:
        self.revision = 0  # counts the changes
        self.weights: WeightsVersion | None = None
        self.checkpoint: AdminCall | None = None  # the last update from disk
        self.adapters: dict[str, DesiredAdapter] = {}
        self.released: frozenset[str] | None = None  # memory tags; None until they are set through the router
        self.is_paused: bool | None = None  # None while neither state is enforced
        self._unloaded: dict[str, None] = {}  # names, oldest first
        self._launch_weights: set[str | None] = set()
        self._earlier_weights: dict[str, None] = {}  # digests, oldest first
        self._pushes: list[_Push] = []

    def covers(self, model_state: ModelState) -> bool:
        """Whether the weight updates apply to this worker. One launched with unknown weights serves another model."""
        if not self.weights:
            return False
        launch = model_state.launch_weights
        return (
            launch is None
            or launch in self._launch_weights
            or launch in self._earlier_weights
            or model_state.weights[0] in self._earlier_weights
        )

    def lacks_weights(self, model_state: ModelState) -> bool:
        return model_state.weights != self.weights and self.covers(model_state)

    def lag_of(self, model_state: ModelState, *, may_lack_adapters: bool = False) -> str | None:
        """How the worker differs from the desired state, in words; None if it does not."""
        if self.weights and self.lacks_weights(model_state):
            own = WeightsVersion(*model_state.weights)
            return (
                f"it has weights {own.digest[:12]} (version {own.version!r}), "
                f"and the current ones are {self.weights.digest[:12]} (version {self.weights.version!r})"
            )
        for name in self.stale_adapters(model_state):
            if name in self._unloaded:
                return f"it has the adapter {name!r}, which has been unloaded"
            if name in model_state.adapters or not may_lack_adapters:
                return f"it lacks the current adapter {name!r}"
        if self.released is not None and model_state.released != self.released:
            return "it has missed a release or resumption of memory"
        return None

    def stale_adapters(self, model_state: ModelState) -> list[str]:
        unwanted = [name for name in model_state.adapters if name in self._unloaded]
        return unwanted + [
            name for name, each in self.adapters.items() if model_state.adapters.get(name) != each.digest
        ]

    def has_set_adapter(self, name: str) -> bool:
        return name in self.adapters or name in self._unloaded

    def set_adapter(self, name: str, adapter: DesiredAdapter | None) -> None:
        """Record a loaded adapter, or an unloaded one if `adapter` is None."""
        self.adapters.pop(name, None)
        self._unloaded.pop(name, None)
        if adapter:
            self.adapters[name] = adapter
        else:
            _remember(self._unloaded, name, _MAX_UNLOADED_NAMES)
        self.revision += 1

    def set_weights(self, weights: WeightsVersion, earlier: Iterable[ModelState]) -> None:
        """`earlier` is the state of the workers in rotation before the update."""
        for model_state in earlier:
            self._launch_weights.add(model_state.launch_weights)
            _remember(self._earlier_weights, model_state.weights[0], _MAX_EARLIER_WEIGHTS)
        _remember(self._earlier_weights, weights.digest, _MAX_EARLIER_WEIGHTS)
        self.weights = weights
        self.revision += 1

    def forget_weights(self) -> None:
        """Drop all weight updates, because another model has taken over."""
        self.forget_pushes()
        self._launch_weights.clear()
        self._earlier_weights.clear()
        self.weights = self.checkpoint = None
        self.revision += 1

    def weight_calls(self) -> list[AdminCall]:
        """The kept updates, to replay in order. Only the resulting digest shows whether they were enough."""
        assert self.weights
        calls = filter(None, [self.checkpoint, *(push.call for push in self._pushes)])
        return [call.with_fields(weight_version=self.weights.version) for call in calls]

    def keep_checkpoint(self, call: AdminCall) -> None:
        self.forget_pushes()
        self.checkpoint = call

    def keep_push(self, call: AdminCall, names: frozenset[str], size_bytes: int) -> None:
        """Keep a tensor update for replay, and take ownership of its spool."""
        self.note_replaced(names)
        self._pushes.append(_Push(call, names, size_bytes))
        while len(self._pushes) > _MAX_KEPT_PUSHES or sum(push.size_bytes for push in self._pushes) > _MAX_KEPT_BYTES:
            self._pushes.pop(0).call.close()

    def note_replaced(self, names: frozenset[str]) -> None:
        """Drop fully overwritten pushes, so a trainer that sends the same tensors each step costs one step's space."""
        earlier, self._pushes = self._pushes, []
        for push in earlier:
            if push.names and push.names <= names:
                push.call.close()
            else:
                self._pushes.append(push._replace(names=push.names - names))

    def is_keeping(self, call: AdminCall) -> bool:
        return any(push.call is call for push in self._pushes)

    def forget_pushes(self) -> None:
        while self._pushes:
            self._pushes.pop().call.close()


def _remember(keys: dict[str, None], key: str, limit: int) -> None:
    keys[key] = None
    if len(keys) > limit:
        del keys[next(iter(keys))]
