"""Baton as users install it: outside the checkout, with no extras or with the oldest dependencies that it allows."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import grpc
import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from baton.api.python.arguments import as_data_url
from tests.checkpoints import write_tiny_llama
from tests.gguf_files import write_gguf
from tests.http.issuers import AUDIENCE, LocalIssuer
from tests.images.reference import draw, write_idefics3
from tests.servers import REAL_MODEL, Endpoint, Server, serve, up, wait_until
from tests.stores import redis_server
from tests.system.building import IN_SPARE_TIME, ROOT, copy_checkout, with_ccache

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
LIGHT_EXTRAS = ("grpc", "images", "jwt", "redis", "sentencepiece")

pytestmark = [pytest.mark.system, pytest.mark.slow, pytest.mark.timeout(2400)]


def install(folder, *requirements):
    subprocess.run([*IN_SPARE_TIME, sys.executable, "-m", "venv", folder], check=True)
    if requirements:
        pip(folder, "install", *requirements)
    return folder


def pip(environment, *arguments):
    command = [*IN_SPARE_TIME, environment / "bin/pip", "--quiet", *arguments]
    subprocess.run(command, env=with_ccache(environment.parent), check=True)


def lowest(line):
    """The pin of the lowest version that a requirement allows."""
    requirement = Requirement(line)
    [version] = [bound.version for bound in requirement.specifier if bound.operator in (">=", "==")]
    requirement.specifier = SpecifierSet(f"=={version}")
    return str(requirement)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From `make wheel`, with the lowest versions of the build tools. The install from git has the newest."""
    folder = tmp_path_factory.mktemp("wheel")
    (pins := folder / "pins.txt").write_text("\n".join(map(lowest, PYPROJECT["build-system"]["requires"])))
    source = copy_checkout(folder / "source")
    install(source / ".venv", "pip>=25.3")
    environment = with_ccache(folder) | {"PIP_BUILD_CONSTRAINT": str(pins)}
    subprocess.run([*IN_SPARE_TIME, "make", "wheel"], cwd=source, env=environment, check=True)
    [built] = source.glob("dist/*")
    assert "-cp311-abi3-manylinux" in built.name
    return built


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return write_gguf(write_tiny_llama(folder / "tiny"), folder / "model.gguf", ["Q8_0"])


@pytest.fixture(scope="module")
def oldest(wheel, tmp_path_factory):
    """The commands of an environment with the lowest version of each dependency."""
    lines = PYPROJECT["project"]["dependencies"] + [line for extra in LIGHT_EXTRAS for line in EXTRAS[extra]]
    return install(tmp_path_factory.mktemp("oldest"), wheel, *map(lowest, lines)) / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_is_small_and_serves(request, tmp_path, source, gguf):
    environment, no_compiler = install(tmp_path / "environment"), os.environ | {"PATH": ""}
    if source == "wheel":
        command = [environment / "bin/pip", "install", "--quiet", request.getfixturevalue("wheel")]
        subprocess.run(command, env=no_compiler, check=True, preexec_fn=lambda: os.nice(19))
    else:
        pip(environment, "install", f"git+{ROOT.as_uri()}")

    assert not [*environment.glob("lib/*/site-packages/torch"), *environment.glob("lib/*/site-packages/transformers")]
    size_bytes = sum(512 * path.lstat().st_blocks for path in environment.rglob("*"))
    print(f"the environment takes {size_bytes / 1e6:.0f} MB")
    assert size_bytes < 300e6
    options = {"command": [environment / "bin/baton"], "cwd": tmp_path, "env": no_compiler}
    with up(gguf, **options) as server:
        assert len(server.generate("Once", max_new_tokens=4, ignore_eos=True)["output_ids"]) == 4
    with up(REAL_MODEL, **options) as server:
        answer = server.generate("The capital of France is", temperature=0, max_new_tokens=4)
        assert "<html" in server.ok("/")  # the dashboard is data, which a wheel could leave out
    assert "Paris" in answer["text"] and answer["meta_info"]["transferred_tokens"] == 5


@pytest.mark.parametrize("tool", ["uvx --from", "pipx run --spec"])
def test_a_tool_runner_serves_from_the_wheel(wheel, tiny_model, tmp_path, tool):
    name, *flags = tool.split()
    command = [Path(sys.prefix, "bin", name), *flags, wheel, "baton"]
    settings = {"PIPX_HOME": str(tmp_path), "UV_PYTHON": sys.executable, "UV_NATIVE_TLS": "1"}
    with serve(tiny_model, command=command, cwd=tmp_path, env=os.environ | settings) as server:
        assert server.generate("a", max_new_tokens=1)["output_ids"]


def test_the_oldest_dependencies_serve_a_chat_with_an_image_and_a_grammar(oldest, tmp_path):
    content = [{"type": "image_url", "image_url": {"url": as_data_url(draw(50, 41))}}, {"type": "text", "text": "Red?"}]
    schema = {"properties": {"red": {"type": "boolean"}}, "required": ["red"], "additionalProperties": False}
    body = {
        "messages": [{"role": "user", "content": content}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema | {"type": "object"}}},
        "temperature": 0,
        "max_tokens": 100,
    }
    model = write_idefics3(tmp_path / "model")
    with redis_server() as store:
        tiers = ("--enable-hierarchical-cache", "--hicache-storage-backend=redis", "--hicache-storage-path", store.url)
        with up(model, *tiers, command=[oldest / "baton"], cwd=tmp_path) as server:
            answer = server.ok("/v1/chat/completions", body)["choices"][0]["message"]["content"]
            assert json.loads(answer) in ({"red": True}, {"red": False})
            wait_until(lambda: server.call("/flush_cache", {})[0] == 200)
            chunks = list(server.events("/v1/chat/completions", body))
            assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == answer
            assert re.search(r'^sglang:hicache_hit_pages_total.*"storage".* [1-9]', server.ok("/metrics"), re.MULTILINE)
            assert "/generate" in server.ok("/openapi.json")["paths"]
            subprocess.run([oldest / "baton", "status", "--url", server.url], check=True)


def test_the_oldest_dependencies_serve_a_model_from_the_hub_over_grpc(oldest, tmp_path):
    server = serve(REAL_MODEL, "--grpc-mode", command=[oldest / "baton"], cwd=tmp_path)
    request = pb.GenerateRequest(tokenized={"input_ids": [5, 6]}, sampling_params={"max_new_tokens": 1})
    try:
        wait_until(lambda: "grpc://" in server.log or server.process.poll() is not None, 120)
        with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
            [reply] = SglangSchedulerStub(channel).Generate(request)
        assert len(reply.complete.output_ids) == 1
    finally:
        server.__exit__()


def test_the_oldest_dependencies_verify_a_jwt(oldest, tiny_model, tmp_path):
    with LocalIssuer() as issuer, serve(tiny_model) as worker:
        flags = ("--worker-urls", worker.url, "--jwt-issuer", issuer.url, "--jwt-audience", AUDIENCE)
        with Server("route", *flags, command=[oldest / "baton"], cwd=tmp_path) as router:
            tokens = [issuer.token("rsa"), issuer.token("ec"), issuer.token(exp=1), issuer.token("ec", kid="rsa")]
            assert [Endpoint(router.url, token).call("/v1/models")[0] for token in tokens] == [200, 200, 401, 401]


@pytest.mark.parametrize("extra", sorted(set(EXTRAS) - {*LIGHT_EXTRAS, "test", "torch"}))
def test_the_other_system_tests_run_the_oldest_version_of_a_heavy_extra(extra):
    """PyTorch is left out: its oldest build on PyPI needs gigabytes of CUDA libraries."""
    pins = map(Requirement, (ROOT / "constraints.txt").read_text().split())
    assert {Requirement(lowest(line)) for line in EXTRAS[extra]} <= set(pins)
