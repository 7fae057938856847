"""What can be checked of deployments across hosts with no Ray and no containers."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from baton.cli import make_parser
from baton.cli.up import _with_absolute_paths
from baton.cluster.keys import keys_across_hosts
from baton.cluster.ray.resources import cpus_per_rank, leading_bundles
from baton.config import AccessConfig, EngineConfig

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("node_cpus", "rank_counts", "expected"),
    [
        ([8, 8], [1, 1], 8),
        ([8, 8], [1, 1, 1], 4),
        ([0, 8], [1, 1], 4),  # a head that takes no work
        ([8, 8, 8], [1, 2], 4),  # 8 would part the two ranks
        ([2, 2], [4], 1),
        ([1], [1, 1], 1),  # too few, which Ray is left to say
        ([], [1], 1),
    ],
)
def test_cpus_are_shared_out(node_cpus, rank_counts, expected):
    assert cpus_per_rank(node_cpus, rank_counts) == expected


@pytest.mark.parametrize(("nodes", "expected"), [("a", "a"), ("aaaa", "a"), ("abab", "ab"), ("aaba", "aaab")])
def test_ranks_on_one_node_share_a_process_where_all_can(nodes, expected):
    assert "".join(nodes[bundle] for bundle in leading_bundles(nodes)) == expected


@pytest.mark.parametrize("given", [{}, {"api_key": "a"}, {"admin_api_key": "b"}, {"api_key": "a", "cluster_key": "c"}])
def test_workers_have_every_key_and_clients_need_no_new_one(given):
    router, workers = keys_across_hosts(AccessConfig(**given))
    assert (router.api_key, router.admin_api_key) == (given.get("api_key"), given.get("admin_api_key"))
    assert workers.api_key and workers.admin_api_key and workers.cluster_key == router.cluster_key is not None
    assert all(getattr(workers, name) == key for name, key in given.items())
    assert workers.admin_api_key != router.api_key


def test_nodes_get_a_templates_file_by_its_whole_path_and_a_name_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mistral").mkdir()
    for given, expected in (("mistral", "mistral"), ("own.jinja", str(tmp_path / "own.jinja"))):
        config = EngineConfig(model_path="a/b", chat_template=given)
        assert _with_absolute_paths(config, SimpleNamespace(commit="c")).chat_template == expected


def test_a_missing_ray_is_one_line():
    code = "import sys; sys.modules['ray'] = None; from baton.cli import main; main()"
    command = [sys.executable, "-c", code, "up", "--model-path=none", "--ray-address=127.0.0.1:1"]
    [line] = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert line.endswith('pip install ".[ray]"')


def test_the_kubernetes_example_holds_together():
    parts = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
    services = {part["metadata"]["name"]: part["spec"] for part in parts if part["kind"] == "Service"}
    urls = {"prefill": [], "decode": []}
    for part in (part for part in parts if part["kind"] in ("Deployment", "StatefulSet")):
        spec, labels = part["spec"], part["spec"]["template"]["metadata"]["labels"]
        [container] = spec["template"]["spec"]["containers"]
        arguments, service = make_parser().parse_args(container["args"]), spec.get("serviceName", "baton")
        assert {"name": "http", "containerPort": arguments.port} in container["ports"]
        assert (spec["selector"]["matchLabels"] | services[service]["selector"]).items() <= labels.items()
        if part["kind"] == "Deployment":
            router = arguments
        else:
            pods = (f"{part['metadata']['name']}-{number}" for number in range(spec["replicas"]))
            urls[arguments.disaggregation_mode] += [f"http://{pod}.{service}:{arguments.port}" for pod in pods]
    assert urls == {"prefill": router.prefill, "decode": router.decode}


def test_the_image_is_built_from_files_that_exist():
    assert all((ROOT / name).exists() for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
