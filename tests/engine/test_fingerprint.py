"""Workers whose answers would differ have different fingerprints."""

import json
import shutil
from types import SimpleNamespace

import pytest

from baton.checkpoint.checkpoint import open_checkpoint
from baton.config import EngineConfig
from baton.engine.model import load_model
from baton.layout import PageLayout


def fingerprint(folder):
    checkpoint = open_checkpoint(str(folder))
    sizes = SimpleNamespace(layout=PageLayout(checkpoint.layer_states, 16, "float32"))
    return load_model(EngineConfig(model_path=str(folder)), checkpoint, sizes, lambda: None).fingerprint("weights")


@pytest.mark.parametrize(
    ("file", "change", "differences"),
    [
        ("chat_template.jinja", "{{ messages[0].content }}", ["chat template"]),
        ("additional_chat_templates/tool_use.jinja", "{{ tools }}", ["chat template"]),
        ("generation_config.json", {"eos_token_id": [5, 6]}, ["stop tokens"]),
        ("generation_config.json", {"do_sample": True, "temperature": 0.25}, ["generation defaults"]),
        ("generation_config.json", {"transformers_version": "4.0.0"}, []),
        ("tokenizer_config.json", {"split_special_tokens": True}, ["tokenizer"]),
    ],
)
def test_a_changed_file_shows_under_its_own_name(tiny_model, tmp_path, file, change, differences):
    folder = shutil.copytree(tiny_model, tmp_path / "copy")
    (path := folder / file).parent.mkdir(exist_ok=True)
    if isinstance(change, dict):
        change = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change)
    path.write_text(change)
    before, after = fingerprint(tiny_model), fingerprint(folder)
    assert [name for name in before if before[name] != after[name]] == differences
