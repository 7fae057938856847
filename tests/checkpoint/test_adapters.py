"""LoRA adapters against peft on both backends, and what is refused when one is read."""

import dataclasses
import json
import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import baton
from baton.checkpoint.adapter import projection_weights, read_adapter
from baton.checkpoint.checkpoint import open_checkpoint
from baton.errors import SetupError
from baton.layout.parallel import Parallelism
from tests.adapters import peft_logprobs, write_adapter

TOKENS = [7 * n % 97 + 3 for n in range(40)]
LIMIT = 1e-4
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
# Every scale is a power of two, since the cpu backend rounds the scaled factors to float16.
VARIANTS = {
    "llama": {
        "all": {},
        "patterns": {
            "target_modules": "all-linear",
            "rank_pattern": {"q_proj": 16, r"layers\.1\.mlp\.up_proj": 1},
            "alpha_pattern": {r"^model\.layers\.0\..*": 2.0},
            "use_rslora": True,
        },
        "regex": {"target_modules": r".*\.(q|up)_proj|lm_head", "exclude_modules": ["1.mlp.up_proj"], "rank": 33},
        "one layer": {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1], "lora_dropout": 0.5},
    },
    "gpt2": {
        "all": {},
        "regex": {"target_modules": r"transformer\.h\.0\..*\.c_(attn|proj)|lm_head"},
        "one layer": {"target_modules": ["c_attn"], "layers_to_transform": [0], "layers_pattern": "h"},
    },
    "deepseek_v3": {"all": {}},
    "qwen3_next": {"all": {}},
}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    def write(family, variant):
        return write_adapter(tiny(family), tmp_path_factory.mktemp("adapter"), **VARIANTS[family][variant])

    return cache(write)


@pytest.fixture(scope="module")
def expected(tiny, adapter):
    return cache(lambda family, variant: peft_logprobs(tiny(family), adapter(family, variant), TOKENS))


@pytest.fixture
def copy(adapter, tmp_path):
    return shutil.copytree(adapter("llama", "all"), tmp_path / "copy")


@pytest.fixture
def read(tiny):
    checkpoint = open_checkpoint(str(tiny("llama")))
    return lambda folder: read_adapter(str(folder), checkpoint.model, checkpoint.tensors)


def change_config(folder, **options):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def change_tensors(folder, changes):
    path = folder / "adapter_model.safetensors"
    save_file({name: values for name, values in (load_file(path) | changes).items() if values is not None}, path)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("family", VARIANTS)
def test_a_mixed_batch_matches_peft(tiny, adapter, expected, family, backend):
    names = list(VARIANTS[family])
    options = {"backend": backend, "device": "cpu", "kv_cache_dtype": "float32", "max_total_tokens": 1024, "threads": 1}
    with baton.Engine(
        tiny(family), lora_paths=[f"{name}={adapter(family, name)}" for name in names], **options
    ) as engine:
        answers = engine.generate(
            input_ids=[TOKENS] * (len(names) + 1),
            sampling_params={"max_new_tokens": 1},
            lora_path=[None, *names],
            return_logprob=True,
            logprob_start_len=0,
        )
    base, *adapted = ([entry[0] for entry in each["meta_info"]["input_token_logprobs"][1:]] for each in answers)
    for name, logprobs in zip(names, adapted, strict=True):
        assert np.abs(np.subtract(logprobs, expected(family, name))).max() < LIMIT, name
        assert np.abs(np.subtract(logprobs, base)).max() > 0.1, name


@pytest.mark.parametrize("family", VARIANTS)
def test_each_ranks_factors_are_its_part_of_the_whole_change(tiny, adapter, family):
    model = open_checkpoint(str(tiny(family))).model
    loaded, checked = read_adapter(str(adapter(family, "all")), model, {}), set()
    for shard in Parallelism(tensor=2, pipeline=2).shards():
        for weight in projection_weights(model.part(shard)):
            if factors := loaded.factors(weight):
                whole = loaded.changes[weight.name].factors
                change = whole.up @ whole.down
                stored = change.T if family == "gpt2" else change
                np.testing.assert_allclose(factors.up @ factors.down, weight.arrange(stored), atol=1e-6)
                checked.add(weight.name)
    assert checked == loaded.changes.keys()


def test_the_digest_is_of_the_tensors_and_the_scales(adapter, copy, read):
    digest = read(adapter("llama", "all")).digest
    change_config(copy, base_model_name_or_path="elsewhere", lora_dropout=0.1, a_later_option=None)
    assert read(copy).digest == digest
    change_config(copy, lora_alpha=9)
    rescaled = read(copy).digest
    change_tensors(copy, {f"{QUERY}.lora_A.weight": np.ones((4, 64), np.float16)})
    assert len({digest, rescaled, read(copy).digest}) == 3


@pytest.mark.parametrize("prefix", ["", "model.language_model.", "language_model.model."])
def test_other_spellings_of_the_modules_give_the_same_adapter(copy, read, prefix):
    digest, path = read(copy).digest, copy / "adapter_model.safetensors"
    save_file({name.replace("model.layers.", f"{prefix}layers."): each for name, each in load_file(path).items()}, path)
    change_config(copy, target_modules=rf"{prefix}layers\..*_proj")
    assert read(copy).digest == digest


REFUSED_OPTIONS = {
    **dict.fromkeys(["use_dora", "lora_bias", "use_qalora"], True),
    **{f"{kind}_config": {"on": 1} for kind in ("arrow", "kasa", "megatron", "monteclora", "velora")},
    "use_bdlora": {"nblocks": 2},
    "peft_type": "IA3",
    "task_type": "SEQ_CLS",
    "init_lora_weights": "pissa",
    "trainable_token_indices": [0],
    "alora_invocation_tokens": [5],
    "layer_replication": [[0, 2], [1, 2]],
    "target_parameters": ["down_proj"],
    "r": 513,
    "lora_alpha": "8",
    "rank_pattern": {"(": 4},
    "alpha_pattern": {"q_proj": None},
    "target_modules": "[",
    "exclude_modules": ["q_proj"],
    "layers_to_transform": "first",
    "layers_pattern": "(",
    "use_rslora": "yes",
}


@pytest.mark.parametrize("option", REFUSED_OPTIONS)
def test_a_refusal_names_the_option(copy, read, option):
    change_config(copy, **{option: REFUSED_OPTIONS[option]})
    with pytest.raises(SetupError) as refusal:
        read(copy)
    assert option in str(refusal.value).replace(str(copy), "").removeprefix("/adapter_config.json")


def test_a_trainers_own_key_is_passed_over_with_a_warning(copy, read, caplog):
    digest = read(copy).digest
    change_config(copy, unsloth_training_method="lora", unsloth_fixed=True, ensure_weight_tying=True)
    assert read(copy).digest == digest and "unsloth_training_method" in caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "saves_embeddings", "options"),
    [
        ("llama", "auto", {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", True, {"target_modules": ["q_proj"]}),
        ("llama", False, {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}),
        ("gpt2", "auto", {"target_modules": ["c_attn", "lm_head"], "bias": "all"}),
    ],
)
def test_copies_of_the_models_tensors_are_passed_over_unless_they_differ(
    tiny, tmp_path, family, saves_embeddings, options
):
    checkpoint = open_checkpoint(str(tiny(family)))

    def digest():
        return read_adapter(str(tmp_path), checkpoint.model, checkpoint.tensors).digest

    write_adapter(tiny(family), tmp_path, saves_embeddings=saves_embeddings, **options)
    saved, first_digest = load_file(tmp_path / "adapter_model.safetensors"), digest()
    copies = [name for name in saved if ".lora_" not in name]
    change_tensors(tmp_path, {copies[0]: saved[copies[0]] + 0.01})
    with pytest.raises(SetupError, match=f"{copies[0]}' differs from the model's"):
        digest()
    change_tensors(tmp_path, dict.fromkeys(copies))
    assert digest() == first_digest


def test_every_option_of_peft_has_been_considered():
    from peft import LoraConfig

    from baton.checkpoint.adapter_config import _WITHOUT_EFFECT

    assert {field.name for field in dataclasses.fields(LoraConfig)} <= {
        *REFUSED_OPTIONS,
        *_WITHOUT_EFFECT,
        "ensure_weight_tying",
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "lacks .*0.self_attn.q_proj.lora_B"),
        ({f"{QUERY}.lora_A.weight": None, f"{QUERY}.lora_B.weight": None}, "lacks .*0.self_attn.q_proj.lora_A"),
        ({f"{QUERY}.lora_A.weight": np.ones((4, 65), np.float32)}, r"q_proj.lora_A.weight has the shape \[4, 65\]"),
        ({f"{QUERY}.lora_A.weight": np.ones((4, 64), np.int32)}, "q_proj.lora_A.weight has the dtype I32"),
        ({f"{QUERY}.lora_B.weight": np.full((64, 4), np.nan, np.float32)}, "q_proj.lora_B.weight has values"),
        ({f"{QUERY}.lora_B.weight": np.full((64, 4), 3e38, np.float32)}, "q_proj.lora_B.weight has values"),
        ({f"{QUERY}.lora_magnitude_vector": np.ones(64, np.float32)}, "lora_magnitude_vector"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": np.ones(4, np.float32)}, "lora_embedding_A"),
        ({QUERY.replace("0", "2") + ".lora_A.weight": np.ones((4, 64), np.float32)}, "layers.2.*no projection"),
        ({"layers.0.self_attn.q_proj.lora_A.weight": np.ones((4, 64), np.float32)}, "under two names"),
    ],
)
def test_a_refusal_names_the_tensor(copy, read, changes, message):
    change_tensors(copy, changes)
    with pytest.raises(SetupError, match=message):
        read(copy)


@pytest.mark.parametrize(("target", "named"), [("kv_b_proj", "kv_b_proj.lora_A"), ("down_proj", "target_parameters")])
def test_latent_maps_and_routed_experts_are_refused(tiny, tmp_path, target, named):
    folder = write_adapter(tiny("deepseek_v3"), tmp_path, target_modules=[target])
    with pytest.raises(SetupError, match=named):
        read_adapter(str(folder), open_checkpoint(str(tiny("deepseek_v3"))).model, {})


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_or_missing_file_is_named(copy, read, file):
    (copy / file).write_bytes((copy / file).read_bytes()[:-9])
    with pytest.raises(SetupError, match=f"{file} is (damaged|not a JSON object)"):
        read(copy)
    (copy / file).unlink()
    with pytest.raises(SetupError, match=f"has no {file}"):
        read(copy)
