"""The manual's Python examples run, and its flags exist."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from baton.cli import make_parser

ROOT = Path(__file__).parents[2]


def run_example(page, replacements=()):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for old, new in replacements:
        code = code.replace(old, new)
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_the_readmes_client(split):
    assert len(run_example("README.md", [("http://127.0.0.1:8000", split.url)]).split()) > 3


def test_the_engine_example():
    assert run_example("docs/api.md").endswith("\n576\n")


def test_every_flag_in_the_manual_exists():
    [commands] = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    flags = {flag for command in commands.choices.values() for flag in command._option_string_actions}
    for page in set((ROOT / "docs").iterdir()) - {ROOT / "docs/sglang.md"}:  # which has its routers' flags
        text = page.read_text().partition("## Evidence")[0]
        assert set(re.findall(r"`(--[a-z-]+)", text)) <= flags, page
