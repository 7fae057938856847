"""Jinja's sandbox, with bounds on the time and memory that a caller's input can make a template take."""

import time
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton import limits
from baton.errors import RequestError
from baton.text import growth

BUDGET = "_budget"  # the template variable that holds a `RenderBudget`

_YIELD_INTERVAL_S = 0.001
_WRITES_PER_CHAR = 8  # each macro that a text passes through writes it again


class OverBudget(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, field="messages")


class RenderBudget:
    """The time and size limits of one template rendering. Another thread may cancel it."""

    def __init__(
        self,
        values: int = limits.MAX_CHAT_VALUES,
        chars: int = limits.MAX_TEXT_CHARS,
        seconds: float = limits.MAX_RENDER_SECONDS,
    ) -> None:
        self.is_cancelled = False
        self._values_left, self._chars_left, self._writes_left = values, chars, _WRITES_PER_CHAR * chars
        self._seconds = seconds
        self._deadline_s: float | None = None
        self._next_yield_s = time.monotonic() + _YIELD_INTERVAL_S

    def step(self) -> None:
        if time.monotonic() < self._next_yield_s:
            return
        self._deadline_s = self._deadline_s or time.thread_time() + self._seconds
        if self.is_cancelled or time.thread_time() >= self._deadline_s:
            raise OverBudget(f"the chat template took over the limit of {self._seconds} s for these messages")
        time.sleep(0)  # hands the GIL over, or the event loop would wait 5 ms for it after each system call
        self._next_yield_s = time.monotonic() + _YIELD_INTERVAL_S

    def read(self, value: Any, *, counts_chars: bool = True) -> None:
        """Counts a JSON value that goes into the template, with all that it holds."""
        self.step()
        self._values_left -= 1
        if isinstance(value, str):
            self._chars_left -= len(value) if counts_chars else 0
        elif isinstance(value, int):
            self._values_left -= value.bit_length() // 64  # printing one takes quadratic time
        elif isinstance(value, list | dict):
            for item in value:
                self.read(item, counts_chars=counts_chars)
            for item in value.values() if isinstance(value, dict) else ():
                self.read(item, counts_chars=counts_chars)
        if self._values_left < 0 or self._chars_left < 0:
            limit = (
                f"{limits.MAX_CHAT_VALUES} JSON values"
                if self._values_left < 0
                else f"{limits.MAX_TEXT_CHARS} characters"
            )
            raise OverBudget(f"messages, tools and chat_template_kwargs are over the limit of {limit} in all")

    def write(self, text: str) -> None:
        self._writes_left -= len(text)
        if self._writes_left < 0:
            raise _too_long()


def check_length(length: int) -> None:
    if length > limits.MAX_TEXT_CHARS:
        raise _too_long()


def join(pieces: Iterable[str]) -> str:
    """Stops as soon as the text would be too long."""
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        check_length(length := length + len(piece))
    return "".join(kept)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(join)

    def __init__(self, **options: Any) -> None:
        super().__init__(finalize=_write, **options)
        self.filters |= {"_step": _step, "_bounded": _bounded}
        self.filters |= {name: _checked_filter(name, self.filters[name]) for name in growth.FILTERS}

    def from_tree(self, tree: nodes.Template) -> jinja2.Template:
        """The template spends from the budget in each loop and macro, and can keep no value that is too long."""
        for block in list(tree.find_all((nodes.For, nodes.Macro))):
            assert isinstance(block, nodes.For | nodes.Macro)
            block.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_step")))
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _filtered(assignment.node, "_bounded")
        return self.from_string(tree.set_lineno(1).set_environment(self))  # type: ignore[arg-type]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and (length := growth.STRING_METHODS.get(function.__name__)):
            args = tuple(map(list, args)) if function.__name__ == "join" else args  # an iterator is read twice
            named = {name: value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")}
            check_length(length(text, *args, **named))
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (safe_format := super().wrap_str_format(value)) is None:
            return None

        def checked(*args: Any, **kwargs: Any) -> str:
            check_length(growth.formatted(value.__self__, [*args, *kwargs.values()]))
            return safe_format(*args, **kwargs)

        return checked

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int) and left.bit_length() * right > 2**12:
            raise OverflowError("a power is too large")
        if operator == "%" and isinstance(left, str):
            check_length(growth.formatted(left, right if isinstance(right, tuple) else ()))
        for repeated, times in ((left, right), (right, left)) if operator == "*" else ():
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    start = int(hasattr(function, "jinja_pass_arg"))  # Jinja puts its context before the value

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if name == "join":  # an iterator is read twice
            args = (*args[:start], list(args[start]), *args[start + 1 :])
        check_length(growth.FILTERS[name](*args[start:], **kwargs))
        return function(*args, **kwargs)

    return checked


def _too_long() -> OverBudget:
    return OverBudget(f"messages make a prompt over the limit of {limits.MAX_TEXT_CHARS} characters")


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


@jinja2.pass_context
def _step(context: Context, _: None) -> None:
    context[BUDGET].step()


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list):
        check_length(len(value))
    return value


@jinja2.pass_context
def _write(context: Context, value: Any) -> str:
    context[BUDGET].write(text := str(value))
    return text
