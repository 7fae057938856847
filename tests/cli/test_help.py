import shlex

import pytest

from baton.cli import make_parser


@pytest.mark.parametrize("command", ["", "up", "serve", "route", "batch", "chat", "status", "bench", "plan"])
def test_help_opens_with_an_example_that_parses(command, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args([*command.split(), "--help"])
    heading, example, *_ = capsys.readouterr().out.splitlines()
    assert heading == "example:" and example.startswith(f"  baton {command}")
    make_parser().parse_args(shlex.split(example)[1:])
