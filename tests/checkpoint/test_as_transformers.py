"""The ways in which transformers and its older versions save a model, each read by Baton and by transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

from baton import Engine
from baton.checkpoint.checkpoint import open_checkpoint
from baton.errors import RequestError, SetupError
from tests.checkpoints import write_tiny
from tests.models.reference import (
    TOKENS,
    VOCAB_SIZE,
    assert_near,
    baton_logprobs,
    edit_config,
    load_reference,
    reference_logprobs,
    weights_id,
)

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"
OLD_BUFFERS = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


def other(tensors):
    return {name: tensor.flip(0) for name, tensor in tensors.items()}


def stored(change, **config):
    def save(folder):
        save_file(change(tensors_of(folder)), folder / SINGLE)
        edit_config(folder, **config)

    return save


def tied(change):
    return stored(change, tie_word_embeddings=True)


def differing_at_the_end(tensors):
    head = tensors[EMBEDDING].clone()
    head[-1, -1] += 1
    return tensors | {HEAD: head}


def write_shards(folder, shards, index=INDEX):
    weight_map = {}
    for file, tensors in shards.items():
        (folder / file).parent.mkdir(exist_ok=True)
        save_file(tensors, folder / file)
        weight_map = dict.fromkeys(tensors, file) | weight_map
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def single_beside_an_index(folder):
    write_shards(folder, {"model-00001-of-00001.safetensors": other(tensors_of(folder))})


def stale_shards(folder):
    tensors = tensors_of(folder)
    (folder / SINGLE).unlink()
    save_file(other(tensors), folder / "model-00003-of-00003.safetensors")
    write_shards(folder, {"a.safetensors": tensors, "parts/b.safetensors": other({NORM: tensors[NORM]})})


def named_file(folder):
    save_file(other(tensors_of(folder)), folder / "chosen.safetensors")
    edit_config(folder, transformers_weights="chosen.safetensors")


def named_index(folder):
    write_shards(folder, {"a.safetensors": other(tensors_of(folder))}, "chosen.safetensors.index.json")
    edit_config(folder, transformers_weights="chosen.safetensors.index.json")


def base_model(folder):
    edit_config(folder, tie_word_embeddings=True)
    AutoModel.from_pretrained(folder).save_pretrained(folder)


def fused_base_model(folder):
    edit_config(folder, tie_word_embeddings=True)
    AutoModel.from_pretrained(folder).save_pretrained(folder, save_original_format=False)


# Each changes an untied Llama.
TIED = {
    "no head": tied(lambda tensors: without(tensors, HEAD)),
    "an equal head": tied(lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()}),
    "an equal head in float32": tied(lambda tensors: tensors | {HEAD: tensors[EMBEDDING].float()}),
    "only a head": tied(lambda tensors: without(tensors, EMBEDDING) | {HEAD: tensors[EMBEDDING]}),
    "a base model": base_model,
}
UNTIED = {
    "tied, with another head": tied(dict),
    "tied, with a head that differs at its end": tied(differing_at_the_end),
    "untied, with an equal head": stored(lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()}),
    "a prefix too many": stored(lambda tensors: {f"model.{name}": each for name, each in tensors.items()}),
    "no prefix": stored(lambda tensors: {name.removeprefix("model."): each for name, each in tensors.items()}),
    "float64": stored(lambda tensors: {name: each.double() for name, each in tensors.items()}),
    "old buffers": stored(lambda tensors: tensors | OLD_BUFFERS),
    "a bias that the config lacks": stored(lambda tensors: tensors | {"lm_head.bias": torch.randn(VOCAB_SIZE)}),
    "the early class name": stored(dict, architectures=["LLaMAForCausalLM"]),
    "another family's class name": stored(dict, architectures=["Qwen2ForCausalLM"]),
    "one file beside an index": single_beside_an_index,
    "stale shards": stale_shards,
    "a named file": named_file,
    "a named index": named_index,
}
WAYS = {
    **{name: ("llama", save) for name, save in (TIED | UNTIED).items()},
    "gpt2 as a base model": ("gpt2", base_model),
    "gpt2 with a head": ("gpt2", stored(lambda tensors: tensors | {HEAD: tensors["transformer.wte.weight"].flip(0)})),
    "gemma3 as a base model": ("gemma3", base_model),
    "gemma3 with a head": ("gemma3", stored(lambda tensors: tensors | {HEAD: tensors[EMBEDDING].flip(0)})),
    "a base model with a tensor for each expert": ("mixtral", base_model),
    "a base model with fused experts": ("mixtral", fused_base_model),
    "old kinds of layer": ("qwen3_next", stored(dict, layer_types=["mamba", "attention"] * 2)),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_same_files_give_the_same_model(tiny_copy, way):
    family, save = WAYS[way]
    save(folder := tiny_copy(family))
    assert_near(baton_logprobs("cpu", folder), reference_logprobs(load_reference(folder)))


def test_a_tied_model_keeps_its_id_and_its_size_however_it_is_stored(tiny, tmp_path):
    found = []
    for name, save in TIED.items():
        save(folder := shutil.copytree(tiny("llama"), tmp_path / name))
        checkpoint = open_checkpoint(str(folder))
        found.append((weights_id(folder), checkpoint.weight_bytes, checkpoint.shape))
    assert found == [found[0]] * len(TIED)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (stored(lambda tensors: without(tensors, HEAD)), f"lack the tensor {HEAD}"),
        (tied(lambda tensors: tensors | {HEAD: tensors[HEAD][1:].clone()}), f"{HEAD} has the shape"),
        (stored(dict, transformers_weights="absent.safetensors"), "lacks absent.safetensors"),
        (stored(dict, transformers_weights="../model.safetensors"), "transformers_weights"),
        (stored(dict, architectures=["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        (stored(dict, per_layer_config={"0": {"intermediate_size": 8}}), "per_layer_config"),
    ],
)
def test_the_rest_is_refused_by_name(tiny_copy, save, message):
    save(folder := tiny_copy("llama"))
    with pytest.raises(SetupError, match=message):
        open_checkpoint(str(folder))


@pytest.mark.parametrize("has_own_file", [False, True])
def test_generation_settings_in_the_model_config(tiny_copy, has_own_file):
    folder = tiny_copy("llama")
    edit_config(folder, do_sample=True, temperature=0.5, top_k=7, repetition_penalty=1.25)
    (folder / "generation_config.json").unlink()
    if has_own_file:
        (folder / "generation_config.json").write_text('{"do_sample": true, "top_p": 0.5}')
    theirs = AutoModelForCausalLM.from_pretrained(folder).generation_config.to_diff_dict()
    expected = {name: theirs[name] for name in theirs.keys() & {"temperature", "top_k", "top_p", "repetition_penalty"}}
    assert expected and open_checkpoint(str(folder)).generation_defaults == expected


def start(folder):
    return Engine(folder, backend="cpu", threads=1, max_total_tokens=512, kv_cache_dtype="float32")


def assert_serves(engine, folder):
    answer = engine.generate(
        input_ids=TOKENS, sampling_params={"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0
    )
    found = [entry[0] for entry in answer["meta_info"]["input_token_logprobs"][1:]]
    assert_near(found, reference_logprobs(load_reference(folder))[range(len(TOKENS) - 1), TOKENS[1:]])


@pytest.mark.parametrize("is_tied", [False, True])
def test_updates_from_disk_and_pushes(tiny, tmp_path, is_tied):
    served = write_tiny("llama", tmp_path / "served", vocab_size=VOCAB_SIZE, seed=1, tie_word_embeddings=is_tied)
    with start(served) as engine:
        for name, save in (TIED if is_tied else TIED | UNTIED).items():
            save(folder := shutil.copytree(tiny("llama"), tmp_path / name))
            engine.update_weights_from_disk(served)
            engine.update_weights_from_disk(folder)
            assert_serves(engine, folder)
            if name in (TIED if is_tied else ("a prefix too many", "no prefix", "old buffers", "float64")):
                engine.update_weights_from_disk(served)
                engine.update_weights_from_tensor(tensors_of(folder))
                assert_serves(engine, folder)
        if is_tied:
            with pytest.raises(RequestError, match=f"{HEAD} is not tied"):
                engine.update_weights_from_disk(tiny("llama"))
