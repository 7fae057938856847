"""Writes docs/flags.md from the command line's parser: `make flags`."""

import argparse
import re
from collections import defaultdict
from pathlib import Path

from baton.cli import make_parser

PAGE = Path(__file__).parents[1] / "docs/flags.md"
INTRODUCTION = """# Flags

`make flags` writes this page from the parser. Flags are grouped as in `--help`, and each is listed once.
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
    """A section for each argument group. In it, a table for each set of commands that share flags."""
    sections = defaultdict(lambda: defaultdict(list))
    for name, command in commands().items():
        for group in command._action_groups:
            is_untitled = group in (command._positionals, command._optionals)
            title = f"baton {name}" if is_untitled else group.title[0].upper() + group.title[1:]
            for action in group._group_actions:
                if action.dest != "help" and action.help != argparse.SUPPRESS:
                    sections[title][row(action)].append(f"`{name}`")
    page = INTRODUCTION
    for title, commands_by_row in sorted(sections.items(), key=lambda item: item[0].startswith("baton ")):
        page += f"\n## {title}\n"
        rows_by_commands = defaultdict(list)
        for text, names in commands_by_row.items():
            rows_by_commands[", ".join(names)].append(text)
        for names, rows in rows_by_commands.items():
            page += f"\n| Flag of {names} | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"
    return page


if __name__ == "__main__":
    PAGE.write_text(reference())
