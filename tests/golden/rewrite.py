"""Rewrites the golden answers: `make golden`."""

import json
import re
import sys
import tempfile
from pathlib import Path

from baton.backends.cpu import _native
from tests.golden.cases import ANSWERS, CASES, compute


def rewrite(path, cases):
    """Within one kernel version, cases may be added but no answer may change: stored KV pages rely on it."""
    old, answers = json.loads(path.read_text()), {}
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            answers[name] = compute(case, Path(folder))
    changed = [name for name in answers if old["answers"].get(name, answers[name]) != answers[name]]
    if changed and old["kernel_version"] >= _native.KERNEL_VERSION:
        sys.exit(f"the answers of {', '.join(changed)} have changed; if that is meant, raise kKernelVersion")
    text = json.dumps({"kernel_version": _native.KERNEL_VERSION, "answers": answers}, indent=1)
    path.write_text(re.sub(r"\[[^]]*\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n")


if __name__ == "__main__":
    rewrite(ANSWERS, CASES)
