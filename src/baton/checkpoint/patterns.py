"""Matches untrusted regular expressions, from an adapter's config, under a CPU time limit.

`re` holds the GIL and has no time limit, so this file runs as a script in a process of its own. It imports only from
the standard library, and so starts in milliseconds.
"""

import json
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_BASE_CPU_S = 0.5
_CPU_S_PER_PAIR = 5e-6  # per pattern and name, since a config may have a pattern for every module of a large model


class Match(NamedTuple):
    pattern_index: int
    layer: str | None  # the regex group named "layer"


class PatternError(Exception):
    """The message starts with the option's name."""


def first_matches(options: Mapping[str, Sequence[str]], names: Sequence[str]) -> dict[str, dict[str, Match]]:
    """For each option, maps each fully matched name to the first pattern that matches it."""
    import subprocess

    if not any(options.values()):
        return {option: {} for option in options}
    pairs = sum(min(len(patterns), len(names)) for patterns in options.values()) * len(names)
    request = json.dumps([_BASE_CPU_S + _CPU_S_PER_PAIR * pairs, options, names]).encode()
    ended = subprocess.run([sys.executable, "-I", "-S", __file__], input=request, capture_output=True, check=False)
    answers = [json.loads(line) for line in ended.stdout.split(b"\n")[:-1]]
    found = {}
    for option, answer in zip(options, answers, strict=False):
        if isinstance(answer, str):
            raise PatternError(f"{option} is not a valid regular expression ({answer})")
        found[option] = {name: Match(*match) for name, match in answer.items()}
    if unanswered := [option for option in options if option not in found]:
        cause = "takes too long to match" if ended.returncode == -signal.SIGPROF else "could not be matched"
        raise PatternError(f"{unanswered[0]} {cause}")
    return found


def _match(patterns: Sequence[str], names: Sequence[str]) -> dict[str, Match] | str:
    try:
        compiled = [re.compile(pattern) for pattern in patterns]
    except (re.error, OverflowError, RecursionError) as error:
        return str(error)
    matches = {}
    for name in names:
        for index, pattern in enumerate(compiled):
            if found := pattern.fullmatch(name):
                matches[name] = Match(index, found.groupdict().get("layer"))
                break
    return matches


def _main() -> None:
    limit_s, options, names = json.load(sys.stdin)
    # The timer counts CPU time, so a busy host causes no false refusal. It fires even if the parent has died.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    for patterns in options.values():
        print(json.dumps(_match(patterns, names)), flush=True)


if __name__ == "__main__":
    _main()
