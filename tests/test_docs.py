"""The manual is true: its examples run, its commands and flags are the parser's, and its links lead somewhere."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from itertools import product
from pathlib import Path

import pytest

from baton.bench.trace import load_trace
from baton.cli import make_parser
from baton.core.slo import DEFAULT_SLO
from tests import flag_reference
from tests.servers import REAL_MODEL, serve

pytestmark = pytest.mark.fast

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
COMMANDS = flag_reference.commands()
FLAGS = {flag: action for command in COMMANDS.values() for flag, action in command._option_string_actions.items()}


def read(page):
    return (ROOT / page).read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def tables(page):
    """Each as its heading row and its other rows."""
    for text in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
        yield head, rows


def rows_under(page, heading):
    [rows] = (rows for head, rows in tables(page) if heading in head)
    return rows


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def example(page, replacements, index=0):
    code = blocks(page, "python")[index]
    for old, new in replacements.items():
        assert old in code
        code = code.replace(old, str(new))
    return code


def run(code, **options):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_python_example_has_a_test():
    """The one in docs/internals/families.md is run by tests/models/test_families.py, and the rest below."""
    counts = {page: count for page in PAGES if (count := len(blocks(page, "python")))}
    assert counts == {
        "README.md": 1,
        "docs/api.md": 1,
        "docs/images.md": 1,
        "docs/internals/families.md": 1,
        "docs/training.md": 2,
    }


@pytest.mark.slow
def test_the_readmes_client(split):
    assert len(run(example("README.md", {"http://127.0.0.1:8000": split.url})).split()) > 3


@pytest.mark.parametrize(("page", "field"), [("docs/start.md", "choices"), ("docs/api.md", "text")])
@pytest.mark.slow
def test_the_curl_examples(split, page, field):
    [line] = re.findall(r"^curl .*", read(page), re.MULTILINE)
    _, url, _, body = shlex.split(line)
    assert split.ok(url.removeprefix("http://127.0.0.1:8000"), json.loads(body))[field]


def test_the_trace_examples(tmp_path):
    def load(text):
        (path := tmp_path / "trace").write_text(text)
        return [(request.prompt_tokens, request.output_tokens) for request in load_trace(path)]

    examples = blocks("docs/bench.md", "csv") + blocks("docs/bench.md", "jsonl")
    assert list(map(load, examples)) == [[(374, 44)], [(900, 50)], [(0, 64)]]
    names = {column: quoted(cell) for column, cell in rows_under("docs/bench.md", "Column")}
    for header in product(names["Arrival"], names["Prompt length"], names["Answer length"]):
        assert load(",".join(header) + "\n9,1,2\n0,3,4") == [(3, 4), (1, 2)]
    assert f"`{DEFAULT_SLO}`" in read("docs/bench.md")


@pytest.mark.slow
def test_the_engine_example():
    assert run(example("docs/api.md", {})).endswith("\n576\n")


@pytest.mark.slow
def test_the_training_example(tiny_model, capsys):
    exec(example("docs/training.md", {REAL_MODEL: tiny_model}), {})
    assert capsys.readouterr().out == "step-0\nstep-1\n"


@pytest.mark.slow
def test_the_broadcast_example(tiny_model):
    code = example("docs/training.md", {REAL_MODEL: tiny_model, "576": 64}, index=1)
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    assert run(code, env=os.environ | loopback).endswith("[1.0, 1.0]\n")


@pytest.mark.slow
def test_the_image_example(tmp_path):
    from tests.images.reference import draw, write_idefics3

    draw(40, 30).save(tmp_path / "shapes.png")
    with serve(write_idefics3(tmp_path / "model"), "--max-total-tokens", 1024) as server:
        assert run(example("docs/images.md", {"http://127.0.0.1:8000": server.url}), cwd=tmp_path).strip()


def test_the_flag_reference_is_the_parsers():
    assert flag_reference.PAGE.read_text() == flag_reference.reference(), "run `make flags`"


def test_every_flag_in_the_manual_exists():
    of_sglang = set(re.findall(r"--[a-z-]+", read("src/baton/cli/sglang_flags.py"))) | {"--router-policy"}
    for page in PAGES:
        others = of_sglang if page == "docs/sglang.md" else set()
        assert set(re.findall(r"`(--[a-z-]+)", prose(page))) - others <= set(FLAGS), page


def test_a_table_of_a_flags_values_has_them_all_and_marks_the_default():
    found = [(FLAGS[flag], rows) for page in PAGES for head, rows in tables(page) if (flag := head[0][1:-1]) in FLAGS]
    assert found
    for action, rows in found:
        assert {value for row in rows for value in quoted(row[0])} == set(action.choices)
        marked = [quoted(row[0])[0] for row in rows if "(default)" in row[0]]
        assert marked == ([action.default] if action.default else [])


def test_the_table_of_devices_has_each_flags_values():
    for flag, values, *_ in rows_under("docs/deploy.md", "Values"):
        assert set(quoted(values)) == set(FLAGS[flag.strip("`")].choices or ())


def test_the_defaults_that_differ_from_sglangs():
    for flag, command, _, default in rows_under("docs/sglang.md", "Default in Baton"):
        assert f"`{COMMANDS[command.strip('`')]._option_string_actions[flag.strip('`')].default}`" == default


def test_the_first_page_has_every_command_and_extra():
    extras = set(tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]) - {"test"}
    assert {name for row in rows_under("docs/start.md", "Extra") for name in quoted(row[0])} == extras
    assert {row[0] for row in rows_under("docs/start.md", "Command")} == {f"`baton {name}`" for name in COMMANDS}


def test_every_baton_command_parses(tmp_path, monkeypatch):
    parser, count = make_parser(), 0
    (tmp_path / "config.yaml").write_text(blocks("docs/deploy.md", "yaml")[0])
    monkeypatch.chdir(tmp_path)
    for script in (script for page in PAGES for script in blocks(page, "sh")):
        for name, value in re.findall(r'^(\w+)="(.*)"$', script, re.MULTILINE):
            script = script.replace(f"${name}", value)
        for line in re.findall(r"^baton (.*)", script.replace("\\\n", ""), re.MULTILINE):
            parser.parse_args(shlex.split(re.split(r" [&|>]", line)[0], comments=True))
            count += 1
    assert count


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(re.findall(r"\| \[.*?\]\((.*?)\)", read("README.md"))) == {"README.md"}
