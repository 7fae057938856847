"""NEXTN: on by default, no answer changes, and the head's KV goes wherever the model's does."""

import shutil

import pytest

import baton
from tests.adapters import write_adapter
from tests.checkpoints import write_tiny
from tests.draft_heads import write_with_head
from tests.engine import eager
from tests.engine.answers import CASES, bits
from tests.servers import Server, free_port, serve, wait_until

SMALL = {"backend": "cpu", "threads": 1, "max_total_tokens": 8192, "page_size": 4, "chunked_prefill_size": 50}
# A random head agrees with its model only by chance, so few tokens are left to choose from.
FEW_TOKENS = {"logit_bias": dict.fromkeys(("100", "200", "300"), 50), "max_new_tokens": 40}
COUNTS = ("spec_verify_ct", "spec_draft_token_num", "spec_accept_token_num")


@pytest.fixture(autouse=True)
def head_alone(monkeypatch):
    eager.make_drafts_free(monkeypatch.setattr)
    eager.draft_only_with_the_model(monkeypatch.setattr)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        family: write_with_head(family, tmp_path_factory.mktemp(family)) for family in ("qwen3_next", "deepseek_v3")
    }


def answers(engine, cases=CASES, **fields):
    prompts, params = [prompt for prompt, _ in cases], [FEW_TOKENS | sampling for _, sampling in cases]
    return engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True, **fields)


def counts(found):
    return [sum(each["meta_info"].get(name, 0) for each in found) for name in COUNTS]


@pytest.mark.parametrize(
    ("family", "variants"),
    [
        ("qwen3_next", [{}, {"max_total_tokens": 300}, {"pp_size": 2, "tp_size": 2}]),
        ("deepseek_v3", [{}, {"dp_size": 2, "tp_size": 2, "enable_dp_attention": True}]),
    ],
)
def test_it_is_on_by_default_and_changes_no_bit(models, family, variants):
    with baton.Engine(models[family], **SMALL, speculative_algorithm="NONE") as engine:
        expected = bits(answers(engine))
    for options in variants:
        with baton.Engine(models[family], **SMALL | options) as engine:
            _, drafted, accepted = counts(found := answers(engine))
            assert bits(found) == expected and drafted > accepted > 10, options


def test_the_torch_backend_uses_it_if_asked(models):
    options = SMALL | {"backend": "torch", "kv_cache_dtype": "float32"}
    with baton.Engine(models["deepseek_v3"], **options) as engine:
        assert counts(expected := answers(engine, CASES[:2])) == [0, 0, 0]
    with baton.Engine(models["deepseek_v3"], **options, speculative_algorithm="NEXTN") as engine:
        assert all(counts(found := answers(engine, CASES[:2])))
    assert [each["output_ids"] for each in found] == [each["output_ids"] for each in expected]


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3"])
def test_acceptance_is_the_same_through_the_split_and_after_a_hit_in_any_tier(models, family, tmp_path):
    """With overlap, a request's second token would be under way before it could be drafted."""
    flags = ["--speculative-algorithm=NEXTN", "--speculative-num-steps=2", "--disable-overlap-schedule", "--threads=1"]
    flags += ["--page-size=4", "--max-total-tokens=8192"]
    tiers = ["--enable-hierarchical-cache", "--hicache-storage-backend=file", f"--hicache-storage-path={tmp_path}"]
    tiers += ["--hicache-write-policy=write_through", "--hicache-storage-prefetch-policy=wait_complete"]
    role = ["--disaggregation-bootstrap-port", free_port(), "--disaggregation-mode"]
    prompt, sampling = CASES[4][0], FEW_TOKENS | {"sampling_seed": 1, "max_new_tokens": 200}
    with (
        serve(models[family], *flags, *tiers, *role, "prefill", command=eager.COMMAND) as prefill,
        serve(models[family], *flags, "--tp-size=2", "--disaggregation-mode=decode", command=eager.COMMAND) as decode,
        Server("route", "--prefill", prefill.url, "--decode", decode.url, "--handoff=always") as router,
    ):
        first, cached = (prefill.generate(prompt, **sampling) for _ in range(2))
        wait_until(lambda: all(each["healthy"] for each in router.ok("/workers")["workers"]))
        split = router.generate(prompt, **sampling)
        prefill.wait_until_idle()
        prefill.ok("/flush_cache", b"")
        stored = prefill.generate(prompt, **sampling)
    assert first["meta_info"]["cached_tokens"] == 0 and split["meta_info"]["transferred_tokens"] == len(prompt)
    assert min(each["meta_info"]["cached_tokens"] for each in (cached, stored)) > 160
    assert counts([first]) == counts([cached]) == counts([split]) == counts([stored]) and counts([first])[2] > 20


def test_pages_that_were_stored_without_a_head_are_found_with_one_and_the_other_way(models, tmp_path):
    tiers = {
        "enable_hierarchical_cache": True,
        "hicache_storage_backend": "file",
        "hicache_storage_path": str(tmp_path),
    }
    tiers |= {"hicache_storage_prefetch_policy": "wait_complete"}
    found = []
    for algorithm, cases in (("NONE", CASES[4:5]), ("auto", CASES[4:5] + CASES[6:]), ("NONE", CASES[6:])):
        with baton.Engine(models["deepseek_v3"], **SMALL | tiers, speculative_algorithm=algorithm) as engine:
            found += answers(engine, cases)
    assert [each["meta_info"]["cached_tokens"] for each in found] == [0, 168, 0, 68]
    assert bits(found[::2]) == bits(found[1::2]) and all(counts(found[1:2]))


def test_adapters_and_weights_that_have_no_head(models, tmp_path):
    served = shutil.copytree(models["qwen3_next"], tmp_path / "served")
    tuned, adapter = write_tiny("qwen3_next", tmp_path / "tuned", seed=3), write_adapter(served, tmp_path / "adapter")
    with baton.Engine(tuned, **SMALL, lora_paths=[f"a={adapter}"]) as engine:
        expected = bits(answers(engine, lora_path="a"))
    with baton.Engine(served, **SMALL, lora_paths=[f"a={adapter}"]) as engine:
        engine.update_weights_from_disk(str(tuned))
        shutil.rmtree(served)
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert bits(answers(engine, lora_path="a")) == expected


def test_a_model_without_one_is_refused_by_name(tiny_model, tiny_family):
    with pytest.raises(baton.SetupError, match=r"NEXTN needs a draft head.*knows no draft head for Llama"):
        baton.Engine(tiny_model, **SMALL, speculative_algorithm="NEXTN")
    with pytest.raises(baton.SetupError, match=r"NEXTN needs a draft head.*model\.layers\.2\.hnorm"):
        baton.Engine(tiny_family("deepseek_v3"), **SMALL, speculative_algorithm="NEXTN")
