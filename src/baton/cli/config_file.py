"""Reads --config: a YAML mapping from flags, without their dashes, to their values."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml

from baton.cli.launch_line import Actions, GivenFlag, nearest_name
from baton.errors import SetupError

_NULL, _BOOL = "tag:yaml.org,2002:null", "tag:yaml.org,2002:bool"
# The endings of the flags that keep callers out.
_GUARD_ENDINGS = (
    "-key",
    "-keys",
    "jwt-issuer",
    "ssl-certfile",
    "ssl-keyfile",
    "ssl-ca-certs",
    "-cert-path",
    "-key-path",
)


def read_config_file(path: str, actions: Actions, is_known: Callable[[str], bool]) -> list[GivenFlag]:
    """Values are taken as they are written, so that a key such as 0123 or a name such as 1.10 stays whole."""
    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise SetupError(f"{path} is not a mapping; write a line such as `model-path: NAME` for each flag")
        return list(_flags(path, root, actions, is_known))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; give --config a YAML file") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"{path}, line {line}: this is not YAML ({error.problem}); mend that line") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not text ({str(error).splitlines()[0]}); save it as UTF-8") from None


def _flags(path: str, root: yaml.MappingNode, actions: Actions, is_known: Callable[[str], bool]) -> Iterator[GivenFlag]:
    lines: dict[str, int] = {}
    for key, node in root.value:
        name, line = "--" + str(key.value).removeprefix("--").replace("_", "-"), key.start_mark.line + 1
        flag, action = GivenFlag(name, place=f"{path}, line {line}"), actions.get(name)
        if not is_known(name) or name in ("--config", "--help"):
            nearest = nearest_name(name, {each: actions[each] for each in actions.keys() - {"--config", "--help"}})
            remedy = f"did you mean {nearest[2:]}?" if nearest else "the keys are the flags in --help, without dashes"
            raise flag.error(f"there is no key {key.value!r:.80}; {remedy}")
        if (option := action.dest if action else name) in lines:
            raise flag.error(f"{key.value} was given on line {lines[option]} too; keep one")
        lines[option] = line
        if node.tag == _NULL and name.endswith(_GUARD_ENDINGS):  # such as `api-key: #1`, which is a comment
            raise flag.error(f"{key.value} is empty, which would leave the server open; quote a value, or leave it out")
        if node.tag == _NULL:
            continue
        if node.tag == _BOOL and (action is None or action.nargs == 0):
            if yaml.SafeLoader.bool_values[node.value.lower()]:
                yield flag
            elif isinstance(action, argparse.BooleanOptionalAction):
                yield flag._replace(name=next(each for each in action.option_strings if each != name))
        elif values := _values(node):
            yield flag._replace(values=values)


def _values(node: yaml.Node) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [value for item in node.value for value in _values(item)]
    if isinstance(node, yaml.MappingNode):
        return [json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)]
    return [node.value]


def check_values(flag: GivenFlag, action: argparse.Action | None) -> None:
    """argparse would refuse these too, but without the line."""
    key = flag.name.removeprefix("--")
    if action is None:
        raise flag.error(f"{key} cannot be {' '.join(flag.values)!r:.80}")
    if action.nargs == 0 and flag.values:
        raise flag.error(f"{key} is a switch; write true or false")
    if action.nargs is None and len(flag.values) != 1:
        raise flag.error(f"{key} takes one value")
    for value in flag.values:
        if action.choices and value not in action.choices:
            raise flag.error(f"{key} cannot be {value!r:.80}; choose from {', '.join(action.choices)}")
        try:
            if callable(action.type):
                action.type(value)
        except ValueError:
            raise flag.error(f"{key} is {value!r:.80}; give a {'whole ' * (action.type is int)}number") from None
