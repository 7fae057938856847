"""A worker takes its model, its updates and its adapters from the commit that a revision names now."""

import pytest

from tests.adapters import write_adapter
from tests.checkpoints import write_tiny_llama
from tests.hub import COMMIT, Hub, files_of
from tests.servers import serve

NEWER = "deadbeef" * 5


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    def commit(seed):
        model = write_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=100, seed=seed)
        return files_of(model) | files_of(write_adapter(model, tmp_path_factory.mktemp("adapter"), seed=seed))

    with Hub(commit(0), tmp_path_factory.mktemp("hub")) as hub:
        hub.commits[NEWER] = commit(1)
        hub.refs["next"] = NEWER
        yield hub


@pytest.fixture(scope="module")
def worker(hub):
    flags = (
        "--revision=next",
        "--lora-paths=given=owner/tiny@next",
        "--tp-size=2",
        "--threads=1",
        "--max-total-tokens=512",
    )
    with serve("owner/tiny", *flags, env=hub.environment()) as server:
        yield server


def test_updates_follow_the_branch_unless_a_revision_is_given(hub, worker):
    def norm():
        return worker.ok("/get_weights_by_name", {"name": "model.norm.weight"})

    def update(**fields):
        return worker.ok("/update_weights_from_disk", {"model_path": "owner/tiny", **fields})["revision"], norm()

    hub.refs["main"], launched = COMMIT, norm()
    first = update()
    assert first[0] == COMMIT and first[1] != launched
    hub.refs["main"] = NEWER
    assert update() == (NEWER, launched)
    assert update(revision=COMMIT) == first
    [folder] = hub.home.glob(f"hub/*/snapshots/{NEWER}")
    assert update(model_path=str(folder)) == (None, launched)
    status, reply = worker.call("/update_weights_from_disk", {"model_path": str(folder), "revision": "main"})
    assert status == 400 and "has no revision" in reply["message"]


def test_adapters_follow_the_branch_unless_a_revision_is_given(hub, worker):
    def load(**fields):
        return worker.call("/load_lora_adapter", {"lora_name": "tuned", "lora_path": "owner/tiny", **fields})[1]

    hub.refs["main"] = COMMIT
    assert load()["revision"] == COMMIT
    assert load(lora_name="given", revision=NEWER)["success"] and not load(lora_name="given")["success"]
    hub.refs["main"] = NEWER
    assert "is loaded with other content" in load()["error_message"]
    assert load(revision=COMMIT)["revision"] == COMMIT
    assert "has no revision 'typo'" in load(revision="typo")["error_message"]
