"""Typed, validated access to config.json and a checkpoint's other JSON files."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from baton.errors import SetupError

ConfigValue = int | float | str | bool
_Value = TypeVar("_Value", bound=ConfigValue)

# A key that Baton adds to config.json: the context length that it was told to serve, if any.
SERVED_CONTEXT = "served_context_tokens"
TRANSPOSED_EXPERTS = "transposed_experts"  # Baton sets it if the stored experts do not have the usual shape
RESTORE = "Restore the file, or delete the model's folder and download it again."


@dataclass(frozen=True)
class HFConfig:
    """One JSON object of a Hugging Face checkpoint. A null counts as absent, and a key with no default is required.

    Every value read is recorded in `used`, which so holds all settings that affect the model's arithmetic. Workers
    compare `used` and hash it into stored KV keys, so reading another key of a model changes that model's identity.
    """

    values: dict[str, Any]
    source: Path
    aliases: dict[str, str] = field(default_factory=dict)
    used: dict[str, ConfigValue] = field(default_factory=dict)  # shared by every view of one file
    label: str = ""  # prefixes keys in `used`

    @classmethod
    def read(cls, path: Path) -> "HFConfig":
        try:
            values = json.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}. {RESTORE}") from error
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path} is not valid JSON ({error}). {RESTORE}") from error
        if not isinstance(values, dict):
            raise SetupError(f"{path} does not hold a JSON object. {RESTORE}")
        return cls(values, path)

    def with_defaults(self, **defaults: object) -> "HFConfig":
        """Fills in missing keys. An explicit null stays, since it may turn off what is on by default."""
        return replace(self, values=defaults | self.values)

    def with_default_sizes(self, *, vocab: int, hidden: int, inner: int, layers: int, heads: int) -> "HFConfig":
        """transformers may omit sizes that equal its defaults, especially in a multimodal model's text_config."""
        sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner}
        return self.with_defaults(**sizes, num_hidden_layers=layers, num_attention_heads=heads)

    def with_values(self, **values: object) -> "HFConfig":
        return replace(self, values=self.values | values)

    def with_aliases(self, **aliases: str) -> "HFConfig":
        """Reads each name from its alias, if the file has the alias."""
        return replace(self, aliases=self.aliases | aliases)

    @property
    def unrecorded(self) -> "HFConfig":
        """A view whose reads stay out of `used`, so a legacy key and its newer form give the same identity."""
        return replace(self, used={})

    def section(self, name: str, label: str = "") -> "HFConfig":
        value = self._get(name, {})
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return HFConfig(value, self.source, used=self.used, label=self.label + label)

    def has(self, name: str) -> bool:
        return self._get(name, None) is not None

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(name, default)
        if type(value) is not int or value < least:
            raise self.invalid(name, "a positive integer" if least == 1 else f"an integer from {least} on")
        return self._record(name, value)

    def divisor(self, name: str, whole: str, default: int | None = None) -> int:
        value = self.count(name, default)
        if self.count(whole) % value:
            raise self.invalid(name, f"a divisor of {self._key_in_file(whole)}")
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(name, "a positive number")
        return self._record(name, float(value))

    def flag(self, name: str, default: bool) -> bool:
        value = self._get(name, default)
        if not isinstance(value, bool):
            raise self.invalid(name, "true or false")
        return self._record(name, value)

    def text(self, name: str, default: str) -> str:
        value = self._get(name, default)
        if not isinstance(value, str):
            raise self.invalid(name, "a string")
        return self._record(name, value)

    def choice(self, name: str, *supported: _Value) -> _Value:
        """A value that must be one of `supported`. The first is the default."""
        value: _Value = self._get(name, supported[0])
        self._check_choice(name, value, supported)
        return self._record(name, value)

    def choices(self, name: str, default: Sequence[str], supported: Collection[str], **older: str) -> Sequence[str]:
        """A list of supported strings, as long as `default`. `older` maps legacy names to current ones."""
        values: Sequence[str] = self._get(name, list(default))
        if not isinstance(values, list) or len(values) != len(default):
            raise self.invalid(name, f"a list of {len(default)} strings")
        values = [older.get(value, value) if isinstance(value, str) else value for value in values]
        for value in values:
            self._check_choice(name, value, supported)
        self._record(name, " ".join(values))
        return values

    def integers(self, name: str, default: Sequence[int] = ()) -> Sequence[int]:
        values: Sequence[int] = self._get(name, list(default))
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self.invalid(name, "a list of integers")
        self._record(name, str(values))
        return values

    def numbers(self, name: str, default: Sequence[float]) -> tuple[float, ...]:
        """A list as long as `default`."""
        values = self._get(name, list(default))
        is_list = isinstance(values, list) and len(values) == len(default)
        if not is_list or not all(type(value) in (int, float) and math.isfinite(value) for value in values):
            raise self.invalid(name, f"a list of {len(default)} numbers")
        self._record(name, str(numbers := tuple(map(float, values))))
        return numbers

    def token_ids(self, name: str) -> list[int]:
        value = self._get(name, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.invalid(name, "a token id or a list of them")
        return ids

    def refuse(self, *names: str) -> None:
        """Raises if any of these unsupported features is turned on."""
        for name in names:
            if value := self._get(name, None):
                raise self.unsupported(name, value, f"no {name}")

    def invalid(self, name: str, expected: str) -> SetupError:
        found = json.dumps(self._get(name, None))[:80] if self.has(name) else "missing"
        return SetupError(f"In {self.source}, {self._key_in_file(name)} is {found} but must be {expected}. {RESTORE}")

    def unsupported(self, name: str, value: object, supported: str) -> SetupError:
        return SetupError(
            f"{self.source} has {self._key_in_file(name)} {value!r:.80}, which Baton does not support. "
            f"Choose a model with {supported}."
        )

    def _check_choice(self, name: str, value: object, supported: Collection[ConfigValue]) -> None:
        if not any(value == each for each in supported):
            raise self.unsupported(name, value, f"{self._key_in_file(name)} {' or '.join(map(repr, supported))}")

    def _key_in_file(self, name: str) -> str:
        other = self.aliases.get(name, name)
        return other if other in self.values or name not in self.values else name

    def _get(self, name: str, default: object) -> Any:
        value = self.values.get(self._key_in_file(name))
        return default if value is None else value

    def _record(self, name: str, value: _Value) -> _Value:
        self.used[self.label + name] = value
        return value
