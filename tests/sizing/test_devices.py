"""The flags for devices, on made-up cards, and dummy weights."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec.structs import asdict
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import baton
from baton.backends.groups import Group, Groups
from baton.backends.torch.collectives import Collectives
from baton.checkpoint.checkpoint import open_checkpoint
from baton.cluster.ray.resources import bundles_led_by, cpus_per_gpu_rank, gpus_per_rank
from baton.cluster.sharing import assign_gpus, share_host
from baton.config import EngineConfig
from baton.engine.ranks.rank import Assignment
from baton.errors import SetupError
from baton.layout.parallel import Parallelism
from baton.runtime import machine
from baton.sizing import gpus
from baton.sizing.devices import resolve
from baton.sizing.gpus import Gpu, GpuSupport
from baton.sizing.sizes import compute_sizes
from tests.backends.ranks import DictStore
from tests.checkpoints import FAMILIES
from tests.servers import together

GB = 10**9
CARD = Gpu("H100", 9, 80 * GB)
ONE = GpuSupport((CARD,), 13, None, True, 13, True)
NONE = GpuSupport()
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
# Two cards, of which the second is half full.
DRIVER = """
#include <stddef.h>
#include <string.h>
static size_t current;
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "H100", size); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = 9; return which != 75; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 80000000000; return 0; }
int cuDevicePrimaryCtxRetain(size_t *context, int device) { *context = (device + 1ul) << 40; return 0; }
int cuCtxSetCurrent(size_t context) { current = context >> 40; return 0; }
int cuMemGetInfo_v2(size_t *spare, size_t *total) { *total = 80000000000; *spare = *total / current; return 0; }
"""


def config_of(**flags):
    return EngineConfig(model_path="model", **flags)


def write_config(folder, **values):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **values}))
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return open_checkpoint(str(write_config(tmp_path_factory.mktemp("8b"), **LLAMA_8B)), "dummy")


@pytest.fixture
def cards(monkeypatch):
    def install(*free_gb, total_gb=80):
        gpu_support = replace(ONE, gpus=(replace(CARD, total_bytes=total_gb * GB),) * len(free_gb))
        monkeypatch.setattr(gpus, "find_gpu_support", lambda: gpu_support)
        monkeypatch.setattr(gpus, "measure_memory", lambda ids: [(free_gb[each] * GB, total_gb * GB) for each in ids])
        monkeypatch.setattr(machine, "available_memory_bytes", lambda: 32 * GB)
        return gpu_support

    return install


@pytest.mark.parametrize(
    ("gpu_support", "flags", "expected"),
    [
        (NONE, {}, "cpu cpu float32 float16 None"),
        (NONE, {"backend": "torch", "dtype": "half"}, "torch cpu float16 float16 torch"),
        (ONE, {}, "torch cuda bfloat16 bfloat16 triton"),
        (ONE, {"dtype": "float", "attention_backend": "torch"}, "torch cuda float32 float32 torch"),
        (ONE, {"dtype": "half", "kv_cache_dtype": "bf16"}, "torch cuda float16 bfloat16 triton"),
        (ONE, {"backend": "cpu"}, "cpu cpu float32 float16 None"),
        (ONE, {"quantization": "int4", "kv_cache_dtype": "int8"}, "torch cuda bfloat16 int8 triton"),
        (NONE, {"quantization": "int8", "backend": "torch"}, "torch cpu float32 float16 torch"),
        (ONE, {"device": "cpu", "attention_backend": "triton"}, "torch cpu float32 float16 triton"),
    ],
)
def test_what_auto_comes_to(gpu_support, flags, expected, caplog):
    config = resolve(config_of(**flags), "bfloat16", gpu_support)
    fields = ("backend", "device", "dtype", "kv_cache_dtype", "attention_backend")
    assert " ".join(str(asdict(config)[field]) for field in fields) == expected
    assert resolve(config, "float16", gpu_support) == config and not caplog.messages


@pytest.mark.parametrize(
    ("lack", "remedy"),
    [
        ({"has_torch": False}, 'pip install ".[torch]"'),
        ({"has_triton": False}, 'pip install ".[torch]"'),
        ({"torch_cuda": None}, "install a CUDA build"),
        ({"driver_cuda": 12}, "update the driver"),
        ({"gpus": (Gpu("T4", 7, 16 * GB),)}, "compute capability 8.0"),
        ({"gpus": (), "driver_fault": "it broke"}, "it broke"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_one_line(lack, remedy, caplog):
    assert resolve(config_of(), "bfloat16", replace(ONE, **lack)).backend == "cpu"
    [line] = caplog.messages
    assert remedy in line
    with pytest.raises(SetupError) as error:
        resolve(config_of(device="cuda"), "bfloat16", replace(ONE, **lack))
    assert remedy in str(error.value)


@pytest.mark.parametrize(
    ("gpu_support", "flags", "message"),
    [
        (NONE, {"device": "cuda"}, "no NVIDIA GPU is visible"),
        (NONE, {"attention_backend": "triton"}, "without --device cpu needs a GPU"),
        (NONE, {"kv_cache_dtype": "bfloat16"}, "the cpu backend has no"),
        (NONE, {"device": "cpu", "attention_backend": "triton", "dtype": "bfloat16"}, "interpreter"),
        (ONE, {"backend": "cpu", "device": "cuda"}, "is for the torch backend"),
        (ONE, {"quantization": "int8", "attention_backend": "torch"}, "needs Triton"),
        (ONE, {"tp_size": 2}, "each rank takes a GPU"),
        (ONE, {"base_gpu_id": 1}, "each rank takes a GPU"),
    ],
)
def test_refusals(gpu_support, flags, message):
    with pytest.raises(SetupError, match=message):
        resolve(config_of(**flags), "bfloat16", gpu_support)


@pytest.mark.parametrize(
    ("gpu_support", "others", "flag", "reason"),
    [
        (NONE, {}, {"mem_fraction_static": 0.5}, "computes on the CPU"),
        (NONE, {}, {"base_gpu_id": 1}, "computes on the CPU"),
        (NONE, {}, {"disable_cuda_graph": True}, "only Triton's kernels"),
        (ONE, {"disable_cuda_graph": True}, {"cuda_graph_max_bs": 4}, "turns graphs off"),
        (NONE, {}, {"dtype": "bfloat16"}, "computes in float32"),
        (
            replace(ONE, gpus=(CARD,) * 2),
            {"dp_size": 2, "enable_dp_attention": True},
            {"cuda_graph_max_bs": 4},
            "use no graphs",
        ),
    ],
)
def test_a_flag_with_no_meaning_on_the_device_gets_one_line(gpu_support, others, flag, reason, caplog):
    config = resolve(config_of(**others, **flag), "bfloat16", gpu_support)
    assert config == resolve(config, "bfloat16", gpu_support) == resolve(config_of(**others), "bfloat16", gpu_support)
    [line] = caplog.messages
    assert reason in line


def test_an_interpreter_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setattr("baton.sizing.devices.version", {"triton": "3.6.0", "numpy": "2.5.1"}.get)
    with pytest.raises(SetupError, match=r"numpy<2\.4"):
        resolve(config_of(device="cpu", attention_backend="triton"), "bfloat16", NONE)
    assert resolve(config_of(), "bfloat16", ONE).attention_backend == "triton"


def test_the_driver_is_asked_through_its_library(tmp_path, monkeypatch):
    def install_driver(status):
        command = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(command, input=DRIVER, text=True, check=True)

    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "_DRIVER_FILES", [tmp_path / "libcuda.so.1"])
    assert gpus.find_gpu_support() == NONE
    install_driver(0)
    found = gpus.find_gpu_support()
    assert (found.gpus, found.driver_cuda, found.has_torch) == ((CARD, CARD), 12, True)
    assert gpus.measure_memory([1]) == [(40 * GB, 80 * GB)]
    install_driver(803)
    assert "cuInit gave CUDA error 803" in gpus.find_gpu_support().driver_fault
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.find_gpu_support() == NONE


@pytest.mark.parametrize(
    ("line", "major"), [("cuda: Optional[str] = '13.0'", 13), ("cuda: Optional[str] = None", None)]
)
def test_pytorchs_build_is_read_without_importing_it(tmp_path, line, major):
    (tmp_path / "version.py").write_text(f"__all__ = ['cuda']\n{line}\ngit_version = '12'\n")
    assert gpus.cuda_of_build(tmp_path / "version.py") == major


def sizes_on(gpu_support, checkpoint, **flags):
    return compute_sizes(resolve(config_of(**flags), "bfloat16", gpu_support), checkpoint)


def test_the_pool_takes_what_the_card_has_left(cards, large):
    empty, half_full = sizes_on(cards(79), large), sizes_on(cards(39), large)
    assert 50 * GB < empty.pool.size_bytes < 0.9 * 80 * GB - large.weight_bytes
    assert empty.pool.size_bytes - half_full.pool.size_bytes == pytest.approx(40 * GB, rel=1e-3)
    assert (empty.chunk_tokens, empty.graph_rows, empty.layout.dtype) == (4096, 256, "bfloat16")
    capped = sizes_on(cards(79), large, mem_fraction_static=0.5, disable_cuda_graph=True)
    assert capped.pool.size_bytes + large.weight_bytes == pytest.approx(40 * GB, rel=1e-3) and capped.graph_rows == 0
    shared = sizes_on(cards(79, 79), large, tp_size=2)
    assert shared.pool_tokens > 2 * empty.pool_tokens and shared.graph_rows == 256
    rounded = sizes_on(cards(79), large, quantization="int8")
    assert rounded.pool.size_bytes - empty.pool.size_bytes == pytest.approx(large.weight_bytes * 15 / 32, rel=0.01)
    assert sizes_on(cards(25, total_gb=26), large).pool_tokens > 8192
    assert sizes_on(cards(79), large, enable_hierarchical_cache=True).pool.size_bytes < 16 * GB  # the host has 32


def test_a_draft_model_has_working_memory_of_its_own(cards, large):
    alone, drafting = (
        sizes_on(cards(79), large, load_format="dummy", speculative_draft_model_path=path)
        for path in (None, str(large.path))
    )
    weights_and_pools = alone.pool.size_bytes - large.weight_bytes
    assert 2 * drafting.pool.size_bytes < weights_and_pools - 5 * GB


@pytest.mark.parametrize(
    ("free_gb", "flags", "message"),
    [
        (17, {}, r"16.1 GB of it for weights, and 17.0 GB is free; choose a smaller model"),
        (79, {"mem_fraction_static": 0.1}, "allows a rank 8.0 GB"),
        (79, {"max_total_tokens": 10**6}, "more than is available; pass at most"),
    ],
)
def test_too_little_room_is_an_error_at_start(cards, large, free_gb, flags, message):
    with pytest.raises(SetupError, match=message):
        sizes_on(cards(free_gb), large, **flags)


@pytest.mark.parametrize(
    ("rank_counts", "usable", "shares"),
    [
        ([1, 1], range(4), [(0, 1), (1, 1)]),
        ([1, 2, 1], range(2, 6), [(4, 1), (2, 1), (5, 1)]),
        ([1, 1, 1], range(2), [(0, 2), (1, 1), (0, 2)]),
        ([2, 1], range(2), [(0, 2), (0, 2)]),
    ],
)
def test_workers_share_a_gpu_only_if_they_must(rank_counts, usable, shares):
    assert assign_gpus(rank_counts, usable) == shares


def test_up_shares_out_the_cards(cards, large):
    cards(79, 79, 79)
    apart = share_host([config_of(), config_of(tp_size=2)], large)
    assert [(each.base_gpu_id, each.mem_fraction_static) for each in apart] == [(2, 0.9), (0, 0.9)]
    cards(79)
    first, second = share_host([config_of()] * 2, large)
    assert first == second and (first.device, first.mem_fraction_static) == ("cuda", 0.45)
    assert 0 < first.max_total_tokens < apart[0].max_total_tokens / 2


def test_each_rank_of_a_node_has_its_own_gpu():
    config = config_of(device="cuda", base_gpu_id=1, nnodes=2)
    ranks = [Assignment(shard, config, 1, 0, 1, 1, 0, 1, 1) for shard in Parallelism(2, 2).shards()]
    assert [rank.torch_options.device for rank in ranks] == ["cuda:1", "cuda:2"] * 2


def test_ray_is_asked_for_gpus_if_they_are_wanted():
    assert gpus_per_rank(config_of(), [2, 1], [2, 1]) == gpus_per_rank(config_of(device="cuda"), [0], [1]) == 1
    assert gpus_per_rank(config_of(), [2], [2, 1]) == gpus_per_rank(config_of(backend="cpu"), [8], [1]) == 0
    assert cpus_per_gpu_rank([(64, 8), (4, 0), (32, 2)]) == 8
    assert bundles_led_by(1, ["a", "b", "a", "b"]) == [1, 3]


def test_ranks_exchange_16_bit_values():
    tensor_store, pipe_store = DictStore(), DictStore()

    def exchange(rank):
        pipe = {["downstream", "upstream"][rank]: Group(rank, 2, None, pipe_store, "127.0.0.1")} if rank < 2 else {}
        ranks = Collectives(Groups(tensor=Group(rank, 3, None, tensor_store, "127.0.0.1"), **pipe))
        total = ranks.all_reduce(torch.full((1, 3), 2 if rank else 254, dtype=torch.bfloat16))
        if rank == 0:
            ranks.send(total)
        if rank == 1:
            ranks.receive(total.zero_())
        return ranks, total

    for ranks, total in together(exchange, range(3)):
        ranks.close()
        assert total.dtype == torch.bfloat16 and total.tolist() == [[258] * 3]


def test_dummy_weights_are_the_same_on_every_rank_and_backend(tmp_path):
    write_config(tmp_path, **FAMILIES["llama"] | {"vocab_size": 99})
    Tokenizer(WordLevel({str(token): token for token in range(99)}, "0")).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(SetupError, match="has neither"):
        baton.Engine(tmp_path, load_format="safetensors")

    def scores_and_id(**flags):
        with baton.Engine(tmp_path, load_format="dummy", device="cpu", kv_cache_dtype="float32", **flags) as engine:
            options = {"return_logprob": True, "logprob_start_len": 0, "sampling_params": {"max_new_tokens": 0}}
            scores = engine.generate(input_ids=list(range(20)), **options)["meta_info"]["input_token_logprobs"]
            info = engine.get_server_info()
            assert (info["backend"], info["dtype"]) == (flags.get("backend", "cpu"), "float32")
            return [each[0] for each in scores[1:]], info["fingerprint"]["weights"]

    expected, weights_id = scores_and_id()
    assert np.std(expected) > 0.3
    for flags in ({"tp_size": 2}, {"backend": "torch"}):
        assert scores_and_id(**flags) == (pytest.approx(expected, abs=1e-4), weights_id)
