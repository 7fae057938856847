"""Writes docs/flags.md from the command line's parser: `make flags`."""

import argparse
import re
from collections import defaultdict
from pathlib import Path

from baton.cli import make_parser

PAGE = Path(__file__).parents[1] / "docs/flags.md"
INTRODUCTION = """# Flags

`make flags` writes this page from the parser. A flag that several commands share is listed once, under all their names.
"""


def commands():
    [action] = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return action.choices


def row(action):
    meaning, stated = re.fullmatch(r"(.*?) ?(?:\(default: (.*)\))?", (action.help or "") % vars(action)).groups("")
    if action.required:
        default = "required"
    elif stated.startswith("$"):  # the parser's own default is then whatever that variable holds
        default = f"`{stated}`"
    elif action.default is False:
        default = "off"
    elif action.default in (None, []):
        default = stated or "none"
    else:
        default = f"`{action.default}`"
    names = ", ".join(f"`{name}`" for name in action.option_strings or [action.dest.upper()])
    values = ", ".join(f"`{choice}`" for choice in action.choices or ())
    cells = names, default, "; ".join(filter(None, [meaning, values and f"one of {values}"]))
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def reference():
    commands_by_row, rows_by_commands = defaultdict(list), defaultdict(list)
    for name, command in commands().items():
        for action in command._actions:
            if action.dest != "help" and action.help != argparse.SUPPRESS:
                commands_by_row[row(action)].append(name)
    for text, names in commands_by_row.items():
        rows_by_commands[", ".join(names)].append(text)
    head = "| Flag | Default | Meaning |\n|---|---|---|\n"
    return INTRODUCTION + "".join(f"\n## {names}\n\n{head}{''.join(rows)}" for names, rows in rows_by_commands.items())


if __name__ == "__main__":
    PAGE.write_text(reference())
