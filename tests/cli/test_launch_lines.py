"""SGLang's flags and config files, as far as the parser takes them. tests/system/ starts the documented lines."""

import pytest

from baton.cli import make_parser
from baton.cli.launch_line import GivenFlag, Translator
from tests.cli.launch_lines import IDS, LINES

pytestmark = pytest.mark.fast

PARSER = make_parser(["up", "serve", "route", "batch"])
CLEAN = """# A server
model-path: owner/model
tp: 2
api-key: 0123
served_model_name: 1.10
enable-metrics: true
disable-radix-cache: yes
trust-remote-code: false
cache-salt-from-api-key: false
revision:
lora-paths:
  - a=./a
  - {lora_name: b, lora_path: ./b}
"""
AS_FLAGS = (
    *("--model-path=owner/model", "--tp-size=2", "--api-key=0123", "--served-model-name=1.10", "--enable-metrics"),
    *("--disable-radix-cache", "--no-cache-salt-from-api-key", "--lora-paths", "a=./a"),
    '{"lora_name": "b", "lora_path": "./b"}',
)


def parse(*words):
    return PARSER.parse_args(list(map(str, words)))


@pytest.fixture
def refusal(capsys):
    def refusal(*words):
        with pytest.raises(SystemExit, match="2"):
            parse(*words)
        [line] = capsys.readouterr().err.splitlines()
        return line

    return refusal


@pytest.fixture
def config(tmp_path):
    def write(content):
        (path := tmp_path / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("line", LINES, ids=IDS)
def test_a_documented_line_parses_or_is_refused_with_an_alternative(line, refusal, config, monkeypatch):
    monkeypatch.chdir(config("model-path: a").parent)
    if line.refusal in ("", "--chat-template", "needs a GPU"):  # the last two depend on the machine
        assert parse(*line.words()).run
    else:
        cause, _, alternative = refusal(*line.words()).partition("; ")
        assert line.refusal in cause and "is not supported" in cause and alternative


def test_a_flag_with_no_effect_gets_one_note_and_leaves_the_model_alone():
    arguments = parse(
        "up",
        "--lora-paths",
        "a",
        "--trust-remote-code",
        "m",
        "--cuda-graph-bs",
        1,
        2,
        "--stream-interval=4",
        "--port",
        1,
    )
    assert (arguments.model_path, arguments.port) == ("m", 1)
    assert [note.split()[0] for note in arguments.notes] == [
        "--trust-remote-code",
        "--cuda-graph-bs",
        "--stream-interval",
    ]


def test_sglangs_other_names_set_batons_options():
    flags = "--router-policy random --router-tool-call-parser llama --log-level WARN --json-log --tls-key-path k"
    arguments = parse(
        "up", "m", *flags.split(), "--speculative-algo", "EAGLE", "--hicache-size", 0, "--disable-retries"
    )
    assert (
        vars(arguments).items()
        >= {
            "policy": "random",
            "tool_call_parser": None,
            "log_level": "warning",
            "log_format": "json",
            "ssl_keyfile": "k",
            "speculative_algorithm": "NEXTN",
            "hicache_size": None,
            "retry_max_retries": 0,
        }.items()
    )


@pytest.mark.parametrize("command", ["up", "serve", "route"])
def test_no_entry_hides_an_option_of_batons(command):
    parser = PARSER._subparsers._group_actions[0].choices[command]
    translator = Translator(parser._option_string_actions, parser._sglang_flags)
    for name, action in parser._option_string_actions.items():
        for values in [[]] if action.nargs == 0 else [[each] for each in action.choices or ["1"]]:
            [flag] = translator.translate([GivenFlag(name, values)])
            assert (flag.name, flag.values) == (name, values)


def test_a_refusal_does_not_show_a_secret(refusal):
    assert "hunter2" not in refusal("serve", "m", "--ssl-keyfile-password", "hunter2")


def test_up_has_no_tls_to_its_own_workers(refusal):
    assert "`baton route`" in refusal("up", "m", "--router-client-cert-path", "a")


def test_the_model_is_given_once(refusal):
    assert "given twice" in refusal("serve", "--model-path", "a", "b")
    assert "give the model" in refusal("serve", "--port", 1)
    assert parse("batch", "m", "in", "out").model_path == parse("batch", "in", "out", "--model", "m").model_path == "m"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        f"---\n{CLEAN}".strip(),
    ],
    ids=["clean", "byte-order mark", "utf-16", "crlf and blank lines", "a marker and no last newline"],
)
def test_a_config_file_gives_what_its_flags_do(config, saved):
    arguments = vars(parse("serve", "--config", config(saved)))
    assert arguments | {"config": None} == vars(parse("serve", *AS_FLAGS))


def test_the_command_line_overrides_the_file(config):
    path = config(CLEAN + "kv-cache-dtype: fp8_e5m2\njson-log: true\n")
    flags = "--tensor-parallel-size 4 --lora-paths c --kv-cache-dtype int8 --log-format text"
    arguments = parse("up", "other", *flags.split(), f"--config={path}")
    assert (arguments.model_path, arguments.tp_size, arguments.lora_paths) == ("other", 4, ["c"])
    assert (arguments.kv_cache_dtype, arguments.log_format, arguments.api_key) == ("int8", "text", "0123")


def test_a_routers_file_lists_its_workers(config):
    arguments = parse(
        "route", "--config", config("pd-disaggregation: true\nprefill: [[http://a, 9]]\ndecode: http://b")
    )
    assert (arguments.prefill, arguments.decode) == (["http://a", "9"], ["http://b"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\n\nmodle-path: a", "line 3: there is no key 'modle-path'; did you mean model-path?"),
        ("tp: 1\ntp_size: 2", "line 2: tp_size was given on line 1 too"),
        ("api-key: #abc", "line 1: api-key is empty"),
        ("port: many", "line 1: port is 'many'; give a whole number"),
        ("port: [1, 2]", "line 1: port takes one value"),
        ("dtype: int3", "line 1: dtype cannot be 'int3'; choose from auto"),
        ("is-embedding: 1", "line 1: is-embedding is a switch"),
        ("enable-metrics: often", "line 1: --enable-metrics takes no value"),
        ("port: 1\ntorchao-config: int8dq", "line 2: --torchao-config is not supported; pass --quantization"),
        ("config: other.yaml", "line 1: there is no key 'config'"),
        ("port: 1\n\thost: a", "line 2: this is not YAML"),
        ("--port 1", "is not a mapping"),
        (b"model-path: caf\xe9\n", "is not text"),
    ],
)
def test_a_fault_in_the_file_is_named_with_its_line(config, refusal, content, message):
    assert message in refusal("serve", "--config", config(content))
