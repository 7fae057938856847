"""Encoders, embedding decoders and classifiers on both backends against float32 transformers."""

import json
import random
import shutil

import numpy as np
import pytest

from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import LogprobOptions, SampleRow, Segment, StepPlan
from baton.errors import SetupError
from baton.layout.parallel import Parallelism
from tests.backends.driving import GREEDY, open_runner, run
from tests.backends.ranks import open_ranks, run_ranks
from tests.models.reference import BACKENDS, assert_near, edit_config
from tests.pooling_models import reference_output, write_pooling_model

PROMPTS = [random.Random(length).choices(range(5, 30_000), k=length) for length in (150, 1, 37)]


def second_text_types(prompt):
    return [int(index > len(prompt) // 3) for index in range(len(prompt))]


def plan(prompts, has_types=False):
    segments, sample_rows = [], []
    for number, prompt in enumerate(prompts):
        types = second_text_types(prompt) if has_types else ()
        segments.append(Segment(0, prompt, range(10 * number, 10 * number + 10), token_types=types))
        row = sum(len(each.tokens) for each in segments) - 1
        sample_rows.append(SampleRow(row, GREEDY, logprobs=LogprobOptions(hidden_state=True)))
    return StepPlan(tuple(segments), tuple(sample_rows))


def outputs(results):
    return np.array([np.frombuffer(row.hidden_state, np.float32) for result in results for row in result.logprobs])


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *(("bert", {"pooling": pooling}) for pooling in ("cls", "mean", "max")),
        ("bert", {"labels": 1, "hidden_act": "gelu_new"}),
        ("xlm-roberta", {"pooling": "mean"}),
        ("xlm-roberta", {"labels": 3}),
        ("modernbert", {"pooling": "cls"}),
        ("modernbert", {"labels": 2, "classifier_pooling": "mean"}),
        (
            "modernbert",
            {"labels": 1, **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)},
        ),
        ("qwen3", {"pooling": "lasttoken"}),
        ("qwen3", {"pooling": "mean"}),
        ("qwen3", {"labels": 1}),
    ],
    ids=str,
)
def test_outputs_match_transformers(tmp_path, model_type, options):
    reference, has_types = write_pooling_model(model_type, tmp_path, **options), model_type == "bert"
    expected = [
        reference_output(reference, each, options.get("pooling"), has_types and second_text_types(each))
        for each in PROMPTS
    ]
    checkpoint = open_checkpoint(str(tmp_path))
    for backend in BACKENDS:
        for kv_dtype, limit in (("float32", 1e-4), ("float16", 0.02)):
            with open_runner(backend, checkpoint, kv_dtype=kv_dtype) as runner:
                assert_near(outputs(run(runner, plan(PROMPTS, has_types))), expected, limit)


@pytest.mark.parametrize(("model_type", "options"), [("bert", {"pooling": "mean"}), ("modernbert", {"labels": 3})])
def test_bits_do_not_depend_on_the_batch_the_ranks_or_the_instruction_set(tmp_path, monkeypatch, model_type, options):
    write_pooling_model(model_type, tmp_path, **options)
    checkpoint = open_checkpoint(str(tmp_path))
    with open_ranks("shm", checkpoint, Parallelism(2), kv_dtype="float16") as runners:
        [together] = run_ranks(runners, [plan(PROMPTS)])
    monkeypatch.setenv("BATON_CPU_ISA", "portable")
    with open_runner("cpu", checkpoint, threads=1) as runner:
        assert np.array_equal(outputs(run(runner, *(plan([each]) for each in PROMPTS))), outputs(together))


def test_the_context_is_what_the_model_was_trained_on_unless_more_is_asked_for(tmp_path):
    write_pooling_model(
        "xlm-roberta", tmp_path, pooling={"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    )
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 128}')
    assert (checkpoint := open_checkpoint(str(tmp_path))).context_length == 128 and checkpoint.model.pooling == "cls"
    assert open_checkpoint(str(tmp_path), context_tokens=200).context_length == 254


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    write_pooling_model("bert", folder := tmp_path_factory.mktemp("bert"), pooling="mean")
    return folder


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("modules.json", [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}], "module 'Dense'"),
        ("modules.json", {}, r"Cannot read .*modules\.json"),
        ("modules.json", [{"path": "gone", "type": "Pooling"}], r"Cannot read .*gone/config\.json"),
        ("1_Pooling/config.json", {"pooling_mode_weightedmean_tokens": True}, "pooling_mode 'weightedmean'"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, r"pooling_mode 'cls\+mean'"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
    ],
)
def test_what_would_give_other_vectors_is_refused(bert, tmp_path, name, content, cause):
    folder = shutil.copytree(bert, tmp_path / "model")
    if name == "config.json":
        edit_config(folder, **content)
    else:
        (folder / name).write_text(json.dumps(content))
    with pytest.raises(SetupError, match=cause):
        open_checkpoint(str(folder))
