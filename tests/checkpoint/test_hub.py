"""The real hub client against a hub on loopback."""

import json
import subprocess

import pytest

from tests.checkpoints import write_tiny_llama
from tests.hub import COMMIT, Hub, files_of
from tests.servers import BATON, free_port, up

pytestmark = pytest.mark.slow

NEWER = "deadbeef" * 5
TEMPLATE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=100, sharded=True)
    return files_of(folder) | {TEMPLATE: b"tools"}


@pytest.fixture
def hub(files, tmp_path):
    with Hub(files | {"pytorch_model.bin": b"1", "consolidated.safetensors": b"2"}, tmp_path) as server:
        server.commits[NEWER] = files
        yield server


def commit_of(hub, revision="", **settings):
    return hub.open("owner/tiny", revision, "checkpoint.commit", **settings)


def test_only_needed_files_are_fetched_and_only_once(hub, files):
    assert hub.open("owner/tiny").split() == sorted(files)
    hub.paths.clear()
    assert hub.open("owner/tiny").split() == sorted(files)
    assert hub.paths == ["/api/models/owner/tiny/revision/main"]


def test_all_files_come_from_one_commit_though_the_branch_moves(hub, files):
    hub.later_refs = {"main": NEWER}
    assert hub.open("owner/tiny").split() == sorted(files)
    assert [folder.name for folder in hub.home.glob("hub/*/snapshots/*")] == [COMMIT]


@pytest.mark.parametrize("pattern", ["model-00001-*", TEMPLATE])
def test_a_partial_cache_is_completed_or_refused_by_name(hub, files, pattern):
    hub.open("owner/tiny")
    [lost] = hub.home.glob(f"hub/*/snapshots/*/{pattern}")
    lost.unlink()
    refusal = hub.open("owner/tiny", HF_HUB_OFFLINE="1")
    assert lost.name in refusal and "cannot be reached" in refusal
    assert hub.open("owner/tiny", COMMIT).split() == sorted(files)


@pytest.mark.parametrize("is_read", [True, False])
def test_a_cache_needs_added_tokens_only_if_they_are_read(hub, files, is_read):
    settings = b"{}" if is_read else b'{"added_tokens_decoder": {}}'
    hub.commits[COMMIT] = files | {"added_tokens.json": b"{ }", "tokenizer_config.json": settings}
    hub.open("owner/tiny")
    [lost] = hub.home.glob("hub/*/snapshots/*/added_tokens.json")
    lost.unlink()
    outcome = commit_of(hub, HF_HUB_OFFLINE="1")
    assert "lacks added_tokens.json" in outcome if is_read else outcome == COMMIT


def test_a_branch_is_followed_and_the_cache_serves_when_the_hub_cannot(hub):
    hub.open("owner/tiny")
    hub.tokens.clear()
    assert commit_of(hub, HF_TOKEN="secret") == COMMIT and hub.tokens == {"Bearer secret"}
    hub.refs["main"] = NEWER
    assert commit_of(hub) == NEWER
    hub.refs["main"] = COMMIT
    assert commit_of(hub, HF_HUB_OFFLINE="1") == NEWER
    assert commit_of(hub, HF_ENDPOINT=f"http://127.0.0.1:{free_port()}") == NEWER
    for hub.fault in (503, 200, "hang"):
        assert commit_of(hub, HF_HUB_ETAG_TIMEOUT="1000000") == NEWER


def test_revisions(hub):
    hub.refs["refs/pr/1"] = NEWER
    assert commit_of(hub, "refs/pr/1") == commit_of(hub, "refs/pr/1", HF_HUB_OFFLINE="1") == NEWER
    hub.paths.clear()
    show = "checkpoint.commit, 'huggingface_hub.hf_api' in sys.modules, 'urllib.request' in sys.modules"
    assert hub.open("owner/tiny", NEWER, show) == str((NEWER, False, False)) and hub.paths == []
    del hub.refs["refs/pr/1"]
    assert "has no revision 'refs/pr/1'" in commit_of(hub, "refs/pr/1")
    assert "is not valid" in commit_of(hub, "../main")
    assert "is a folder, and has no revision" in hub.open(str(hub.home), "main")


def test_one_file_of_weights_goes_before_an_index(hub, tmp_path):
    single = write_tiny_llama(tmp_path / "single", vocab_size=100) / "model.safetensors"
    hub.commits[COMMIT][single.name] = single.read_bytes()
    assert [name for name in hub.open("owner/tiny").split() if "safetensors" in name] == [single.name]


@pytest.mark.parametrize("has_json", [True, False])
def test_a_sentencepiece_model_is_fetched_only_in_place_of_tokenizer_json(hub, has_json):
    hub.commits[COMMIT]["tokenizer.model"] = b"pieces"
    if not has_json:
        del hub.commits[COMMIT]["tokenizer.json"]
    assert ("tokenizer.model" in hub.open("owner/tiny").split()) != has_json


def test_an_unsupported_architecture_is_refused_before_its_weights(hub):
    hub.commits[COMMIT]["config.json"] = b'{"architectures": ["T5Model"]}'
    assert "architecture 'T5Model'" in hub.open("owner/tiny")
    assert not any("safetensors" in path for path in hub.paths)


@pytest.mark.parametrize(("prefix", "message"), [("config", "has no config.json"), ("model", "not read .bin")])
def test_a_repository_that_lacks_files(hub, prefix, message):
    hub.commits[COMMIT] = {name: data for name, data in hub.commits[COMMIT].items() if not name.startswith(prefix)}
    assert message in hub.open("owner/tiny")


@pytest.mark.parametrize(("name", "message"), [("owner/typo", "Check the spelling"), ("owner/gated", "is gated")])
def test_a_repository_that_is_not_given_out(hub, name, message):
    assert message in hub.open(name)


def test_no_network(hub):
    assert "the hub cannot be reached" in hub.open("owner/tiny", HF_HUB_OFFLINE="1")


def refusal_of(hub, *flags):
    done = subprocess.run(
        [*BATON, "up", "owner/tiny", "--port=0", *flags],
        env=hub.environment(),
        capture_output=True,
        text=True,
        timeout=120,
    )
    return done.stderr.splitlines()[-1]


def test_a_model_that_cannot_be_served_is_refused_before_its_weights(hub, files):
    config = json.loads(files["config.json"]) | {"intermediate_size": 2**36}
    hub.commits[COMMIT]["config.json"] = json.dumps(config).encode()
    assert "GB is available, so it was not downloaded" in refusal_of(hub)
    hub.commits[NEWER] = {name: data for name, data in files.items() if name != "tokenizer.json"}
    assert "nor another tokenizer that Baton reads; pass --tokenizer-path" in refusal_of(hub, "--revision", NEWER)
    assert not list(hub.home.rglob("*.safetensors"))


def test_a_download_dir_takes_the_model_and_the_tokenizer(hub, tiny_model, tmp_path):
    hub.commits[COMMIT] = files_of(tiny_model)
    with up(
        "owner/tiny", "--download-dir", tmp_path / "mine", "--tokenizer-path=owner/tiny", env=hub.environment()
    ) as server:
        assert server.generate("a", max_new_tokens=1)["output_ids"]
    assert list(tmp_path.glob("mine/*/snapshots/*/model.safetensors")) and not list(tmp_path.glob("hub/models*"))
