"""SGLang's documented launch lines, as Baton's commands."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

COMMANDS = {
    "sglang.launch_server": "serve",
    "sglang serve": "serve",
    "sglang_router.launch_router": "route",
    "sglang.srt.disaggregation.mini_lb": "route",
    "sglang_router.launch_server": "up --unified 1",
}


class Line(NamedTuple):
    refusal: str  # a word of it, or nothing if the line starts
    page: str
    command: str

    def words(self):
        """With numbers in place of the shell variables that stand for some."""
        program, flags = re.fullmatch(r"(sglang serve|\S+) (.*)", self.command).groups()
        flags = flags.replace('"$tp_size"', "2").replace('"$SLURM_NODEID"', "0")
        return [*COMMANDS[program].split(), *shlex.split(flags)]


def _read():
    for row in Path(__file__).with_name("sglang_lines.tsv").read_text().splitlines():
        if not row.startswith("#"):
            outcome, page, command = row.split("\t")
            yield Line(outcome.partition(": ")[2], page, command)


LINES = list(_read())
IDS = [f"{line.page}-{number}" for number, line in enumerate(LINES)]
