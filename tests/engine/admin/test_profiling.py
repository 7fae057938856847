"""Profiles and expert records."""

import gzip
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import baton
from baton.runtime.tracing import complete_event, to_trace_process
from tests.servers import Pair, serve, wait_until

PROMPT = [7 * n % 97 + 3 for n in range(40)]
FLAGS = ("--max-total-tokens", 1024, "--threads", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles")


@pytest.fixture(scope="module")
def pair(tiny_model, folder):
    tiers = ("--enable-hierarchical-cache", "--hicache-write-policy", "write_through")
    flags = (*FLAGS, "--profile-dir", folder)
    with Pair(tiny_model, (*flags, *tiers), (*flags, "--tp-size", 2)) as pair:
        yield pair


def tracks_of(events):
    """Checks that each thread's spans nest, as viewers require."""
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append(event)
    for spans in tracks.values():
        ends = []
        for span in spans:
            ends = [*(end for end in ends if end > span["ts"]), span["ts"] + span["dur"]]
            assert ends[-1] == min(ends)
    return tracks


def read_json(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))


def read_trace(path):
    events = read_json(path)["traceEvents"]
    counters = defaultdict(list)
    for event in events:
        if event["ph"] == "C":
            counters[event["name"]].append(event["args"])
    return tracks_of(events), counters


def stop(server):
    return server.ok("/stop_profile").splitlines()[1:]


def test_overlapping_spans_get_lanes_and_nested_ones_share_one():
    times = {"a": (0, 10), "inner": (2, 4), "b": (5, 15), "c": (6, 20), "later": (10, 12)}
    tracks = tracks_of(
        list(to_trace_process([complete_event("copies", name, *each) for name, each in times.items()], "p", 1))
    )
    assert {track: [span["name"] for span in spans] for track, spans in tracks.items()} == {
        "copies": ["a", "inner", "later"],
        "copies 2": ["b"],
        "copies 3": ["c"],
    }


def test_each_rank_of_each_worker_writes_its_own_trace(pair, folder):
    for worker in (pair.prefill, pair.decode):
        worker.ok("/start_profile", {"profile_id": "both", "output_dir": "run/1", "activities": ["CPU", "GPU"]})
    assert "already" in pair.prefill.call("/start_profile")[1]["error"]["message"]
    replies = pair.call_both("/generate", {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 4}})
    assert [status for status, _ in replies] == [200, 200]
    pair.prefill.wait_until_idle()
    [sender], [leader, follower] = stop(pair.prefill), stop(pair.decode)
    assert {sender, leader, follower} == set(map(str, (folder / "run/1").iterdir()))
    assert Path(sender).match("both-prefill-*-rank0.trace.json.gz") and Path(follower).match("both-decode-*-rank1.*")
    tracks, counters = read_trace(sender)
    assert {"scheduling", "ops", "transfers", "tier copies"} <= tracks.keys()
    assert tracks["scheduling"][0]["ts"] < tracks["ops"][0]["ts"] < tracks["transfers"][-1]["ts"]
    assert max(point["used"] for point in counters["KV pages of replica 0"]) == 3
    tracks, counters = read_trace(follower)
    assert tracks["ops"] and counters["memory"][0]["resident_bytes"] > 2**24
    status, reply = pair.decode.call("/start_profile", {"profile_id": "both", "output_dir": str(folder / "run/1")})
    assert status == 400 and "exists already" in reply["error"]["message"]


def test_a_profile_starts_and_stops_by_itself(pair, folder):
    server = pair.decode
    server.ok("/start_profile", {"profile_id": "timed", "start_step": 10, "num_steps": 5})
    server.generate([5], max_new_tokens=4, ignore_eos=True)
    assert not list(folder.glob("timed-*"))
    server.generate([5], max_new_tokens=60, ignore_eos=True)
    wait_until(lambda: len(list(folder.glob("timed-*"))) == 2)
    tracks, _ = read_trace(stop(server)[0])
    assert 5 <= sum(span["args"]["finished_steps"] for span in tracks["scheduling"]) < 15
    assert server.call("/stop_profile")[0] == 400
    server.ok("/start_profile", {"start_step": 10})
    assert stop(server) == []


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_profile_has_what_was_asked_for(tiny_model, tmp_path, backend):
    with baton.Engine(
        tiny_model, backend=backend, device="cpu", profile_dir=str(tmp_path), max_total_tokens=256
    ) as engine:

        def profile(**fields):
            engine.start_profile(**fields)
            engine.generate(input_ids=PROMPT[:3], sampling_params={"max_new_tokens": 2})
            trace, *others = engine.stop_profile()
            return *read_trace(trace), others

        tracks, counters, others = profile(activities=["GPU"], record_shapes=True)
        assert {name.split()[0] for name in tracks} == {"ops"} and not counters and not others
        assert any("49152, 64" in str(span["args"].get("shapes")) for span in tracks["ops"])
        tracks, counters, [snapshot] = profile(activities=["MEM"])
        assert not tracks and counters["memory"] and snapshot.endswith(".memory.json.gz")
        assert sum(segment["active_size"] for segment in read_json(snapshot)["segments"]) > 2**24
        tracks, _, _ = profile(activities=["CPU"], with_stack=backend == "torch")
        assert tracks["scheduling"] and not any("shapes" in span["args"] for span in tracks["ops"])
        calls = [span["name"] for name, spans in tracks.items() if name.startswith("Python") for span in spans]
        assert any("decoder.py" in name for name in calls) == (backend == "torch")


def test_no_trace_leaves_the_folder(pair, folder, tmp_path):
    (folder / "link").symlink_to(tmp_path)
    for field, values in {
        "output_dir": ["..", "a/../../b", str(tmp_path / "new"), "link", "link/new", "a\0b", "a" * 300],
        "profile_id": ["../a", "a/b", "", ".", "a\n", "a" * 129],
        "num_steps": [0],
        "start_step": [-1],
        "activities": [["RPD"]],
        "with_stack": [True],
        "profile_by_stage": [True],
    }.items():
        for value in values:
            status, reply = pair.decode.call("/start_profile", {field: value})
            assert status == 400 and field in reply["error"]["message"], value
    pair.decode.ok("/start_profile", {"output_dir": "swapped"})
    (folder / "swapped").rmdir()
    (folder / "swapped").symlink_to(tmp_path)
    assert pair.decode.call("/stop_profile")[0] == 400
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("action", ["start", "stop", "dump"])
def test_a_dense_model_has_no_expert_record(pair, action):
    status, reply = pair.prefill.call(f"/{action}_expert_distribution_record")
    assert status == 400 and "no experts" in reply["error"]["message"]


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    """A model whose first layer is dense, and the experts that transformers chooses for each token, by layer."""
    import torch
    from transformers import AutoModelForCausalLM

    from tests.checkpoints import write_tiny

    folder, chosen = write_tiny("deepseek_v3", tmp_path_factory.mktemp("routed"), num_hidden_layers=4), {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for number in (1, 2, 3):
        experts = model.model.layers[number].mlp.experts
        experts.register_forward_pre_hook(lambda _, inputs, number=number: chosen.update({number: inputs[1].numpy()}))
    with torch.no_grad():
        model(torch.tensor([PROMPT]))
    return folder, chosen


def record_of(chosen, times):
    """The last layer's experts run only for tokens whose output is read."""
    rows = {layer: experts[-1:] if layer == 3 else experts for layer, experts in chosen.items()}
    counts = {layer: times * np.bincount(experts.ravel(), minlength=8) for layer, experts in rows.items()}
    return {"layers": [{"layer": layer, "expert_tokens": tokens.tolist()} for layer, tokens in counts.items()]}


@pytest.mark.parametrize(
    ("flags", "replicas"),
    [(("--tp-size", 2, "--pp-size", 2), [0]), (("--dp-size", 2), [0, 1]), (("--backend", "torch"), [0])],
    ids=["tensor and pipeline", "data", "torch"],
)
def test_expert_counts_match_the_router_of_transformers(routed, flags, replicas, tmp_path):
    model, chosen = routed
    is_torch = "torch" in flags
    own_flags = ("--device", "cpu", "--profile-dir", tmp_path) if is_torch else ()
    with serve(model, *FLAGS, "--kv-cache-dtype", "float32", "--disable-radix-cache", *flags, *own_flags) as server:

        def ask_each_replica():
            for replica in replicas:
                body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 1}, "data_parallel_rank": replica}
                server.ok("/generate", body)

        ask_each_replica()
        server.ok("/start_expert_distribution_record")
        ask_each_replica()
        assert server.ok("/dump_expert_distribution_record") == record_of(chosen, len(replicas))
        ask_each_replica(), ask_each_replica()
        server.ok("/stop_expert_distribution_record")
        ask_each_replica()
        assert server.ok("/dump_expert_distribution_record") == record_of(chosen, 2 * len(replicas))
        assert server.ok("/dump_expert_distribution_record") == record_of(chosen, 0)

        # These share the server, which is slow to start.
        if is_torch:
            server.ok("/start_profile")
            ask_each_replica()
            tracks, _ = read_trace(*stop(server))
            assert any(span["name"].startswith("aten::") for span in tracks["ops"])
        else:
            assert "--profile-dir" in server.call("/start_profile")[1]["error"]["message"]
