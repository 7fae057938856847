"""An adapter's regular expressions are matched under a time limit, in a process of their own."""

import json
import shutil

import psutil
import pytest

from baton.checkpoint.adapter import read_adapter
from baton.checkpoint.checkpoint import open_checkpoint
from baton.checkpoint.patterns import first_matches
from baton.errors import SetupError
from tests.adapters import write_adapter

ENDLESS = "((.*)*)*!"


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return write_adapter(tiny("llama"), tmp_path_factory.mktemp("adapter"), rank=4)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("target_modules", ENDLESS),
        ("exclude_modules", ENDLESS),
        ("layers_pattern", ENDLESS),
        ("rank_pattern", {ENDLESS: 4}),
        ("alpha_pattern", {ENDLESS: 4}),
        ("rank_pattern", {f"m{number}": 4 for number in range(200_000)}),  # slow to compile
    ],
)
def test_a_pattern_that_would_not_end_is_refused_by_name(tiny, adapter, tmp_path, option, value):
    path = shutil.copytree(adapter, tmp_path / "copy") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {option: value}))
    children = psutil.Process().children()
    with pytest.raises(SetupError, match=f"{option} takes too long"):
        read_adapter(str(path.parent), open_checkpoint(str(tiny("llama"))).model, {})
    assert psutil.Process().children() == children


def test_a_pattern_for_each_module_of_a_large_model_is_taken():
    names = [f"model.layers.{layer}.self_attn.{kind}_proj" for layer in range(80) for kind in "qkvogud"]
    found = first_matches({"rank_pattern": [rf"(.*\.)?({name})" for name in names]}, names)["rank_pattern"]
    assert [found[name].pattern_index for name in names] == list(range(len(names)))
