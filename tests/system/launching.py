"""Starts SGLang's documented lines with local files and this machine's sizes. Run by test_launch_lines.py."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import pytest
import trustme

from tests.adapters import write_adapter
from tests.api import mcp_server
from tests.checkpoints import write_tiny_llama
from tests.cli.launch_lines import IDS, LINES
from tests.draft_heads import write_with_head
from tests.packed_files import write_packed
from tests.servers import BATON, Server, free_port, wait_until
from tests.system.loopback import require_loopback_only

SIZES = ("--tp", "--tp-size", "--dp", "--dp-size", "--pp-size", "--nnodes")
# Off loopback a split worker needs a key, and SGLang too takes Mooncake's address from the environment.
ENVIRONMENT = {"BATON_CLUSTER_KEY": "key", "SSL_CERT_FILE": ""}
TEMPLATE = {
    "name": "my_model",
    **{role: f"<|im_start|>{role}" for role in ("system", "user", "assistant")},
    "sep_style": "CHATML",
    "sep": "<|im_end|>",
    "stop_str": ["<|im_end|>", "<|im_start|>"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require_loopback_only("a server on every address")
    folder = tmp_path_factory.mktemp("files")
    write_adapter(plain := write_tiny_llama(folder / "plain"), folder / "adapter")
    write_packed(plain, folder / "quantized", "gptq")
    (folder / "config.yaml").write_text(f"model-path: {plain}\nenable-metrics: true\nlog-requests: true\n")
    (folder / "template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    (folder / "my_model_template.json").write_text(json.dumps(TEMPLATE))
    tools = {"name": "tools", "protocol": "stdio", "command": sys.executable, "args": ["-P", mcp_server.__file__]}
    (folder / "mcp.yaml").write_text(json.dumps({"servers": [tools | {"required": True}]}))
    (authority := trustme.CA()).cert_pem.write_to_path(folder / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return folder


@pytest.fixture(scope="module")
def with_head(folder):
    return cache(lambda family: write_with_head(family, folder / family))


def localized(line, folder, with_head):
    words, model = line.words(), folder / ("quantized" if "--quantization" in line.command else "plain")
    if re.search(r"--enable-dp-attention|--speculative-algo\w* (EAGLE|NEXTN)", line.command):
        model = with_head("qwen3_next" if "Qwen3-Next" in line.command else "deepseek_v3")
    given = {
        **dict.fromkeys(["--model", "--model-path"], model),
        **dict.fromkeys(["--tls-cert-path", "--tls-key-path", "--client-cert-path", "--client-key-path"], "server.pem"),
        "--ca-cert-path": "authority.pem",
        "--mcp-config-path": "mcp.yaml",
        "--dist-init-addr": f"127.0.0.1:{free_port()}",
        "--router-prometheus-port": free_port(),
    }
    for place, (flag, word) in enumerate(zip(["", *words], words, strict=False)):
        if flag in SIZES:
            word = str(min(int(word), 2))
        word = re.sub(r"://[\w.]+(:\d+)?", f"://127.0.0.1:{free_port()}", word).replace("${local_ip}", "127.0.0.1")
        word = re.sub(r"\S+\.jinja$", "template.jinja", word)
        words[place] = re.sub(r'(^lora\d=|"lora_path":")[^"]+', r"\1adapter", str(given.get(flag, word)))
    return words


@pytest.mark.parametrize("line", LINES, ids=IDS)
def test_a_line_starts_or_is_refused(line, folder, with_head):
    words, options = localized(line, folder, with_head), {"cwd": folder, "env": os.environ | ENVIRONMENT}
    if "--hicache-storage-backend mooncake" in line.command:
        options["env"] |= {"BATON_HICACHE_STORAGE_PATH": f"mooncake://127.0.0.1:{free_port()}"}
    if line.refusal:
        done = subprocess.run([*BATON, *words, "--port=0"], capture_output=True, text=True, timeout=60, **options)
        assert done.returncode and line.refusal in done.stderr.splitlines()[-1]
        return
    with ExitStack() as stack:
        server = Server(*words, **options)
        stack.push(server)
        if re.search(r"--nnodes [^1]", line.command):
            stack.push(Server(*words, "--node-rank=1", **options))
            stack.callback(server.stop)
        if words[0] == "route" or ("--grpc-mode" in words and words[0] == "serve"):
            wait_until(lambda: re.search("routing at|grpc://", server.log) or server.process.poll() is not None, 120)
            assert server.process.poll() is None, server.log
        else:
            assert server.ready().ok("/health_generate") == ""
