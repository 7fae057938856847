"""A checkpoint's JSON files, read with a clear error for each thing that can be wrong in them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import SetupError

ConfigValue = int | float | str | bool

RESTORE = "Restore the file, or delete the model's folder and download it again."


@dataclass(frozen=True)
class Config:
    """A JSON object. A null counts as absent, and a value with no default must be there."""

    values: dict[str, Any]
    source: Path

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            values = json.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}. {RESTORE}") from error
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path} is not valid JSON ({error}). {RESTORE}") from error
        if not isinstance(values, dict):
            raise SetupError(f"{path} does not hold a JSON object. {RESTORE}")
        return cls(values, path)

    def count(self, name: str, default: int | None = None) -> int:
        value = self._get(name, default)
        if type(value) is not int or value <= 0:
            raise self.invalid(name, "a positive integer")
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(name, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self._get(name, default)
        if not isinstance(value, bool):
            raise self.invalid(name, "true or false")
        return value

    def text(self, name: str, default: str) -> str:
        value = self._get(name, default)
        if not isinstance(value, str):
            raise self.invalid(name, "a string")
        return value

    def section(self, name: str) -> "Config":
        value = self._get(name, {})
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return Config(value, self.source)

    def token_ids(self, name: str) -> list[int]:
        value = self._get(name, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.invalid(name, "a token id or a list of them")
        return ids

    def invalid(self, name: str, expected: str) -> SetupError:
        found = "missing" if self.values.get(name) is None else json.dumps(self.values[name])[:80]
        return SetupError(f"In {self.source}, {name} is {found} but must be {expected}. {RESTORE}")

    def unsupported(self, name: str, value: object, supported: str) -> SetupError:
        return SetupError(
            f"{self.source} has {name} {value!r}, which Baton does not support. Choose a model with {supported}."
        )

    def _get(self, name: str, default: object) -> Any:
        value = self.values.get(name)
        return default if value is None else value
