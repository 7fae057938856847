"""Starting, failing to start, and stopping."""

import shlex
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from tests.servers import BATON, REAL_MODEL, Endpoint, Server, serve, up, wait_until

pytestmark = pytest.mark.slow


def failure_line(*arguments):
    done = subprocess.run([*BATON, *map(str, arguments)], capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    [line] = (done.stdout + done.stderr).splitlines()
    return line


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_up_prints_one_line_whose_example_works(split):
    line = split.log.splitlines()[0]
    assert split.url in line
    _, url, _, body = shlex.split(line.partition("try: ")[2])
    assert Endpoint(url).ok("", body.encode())["choices"][0]["message"]["content"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_up_leaves_no_process_behind(tiny_model, ending):
    with up(tiny_model) as server:
        assert len(server.log.splitlines()) == 1
        assert server.worker("prefill").stats()["computed_tokens"] > 0  # the handoff came before the line
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert len(children) == 2
        server.process.send_signal(ending)
        assert server.process.wait(10) == (-ending if ending == signal.SIGKILL else 0)
        wait_until(lambda: all(map(is_gone, children)))


def test_up_runs_any_mix_of_workers(tiny_model):
    with Server("up", "--model", tiny_model, "--prefill", 2, "--unified", 1, "--served-model-name", "mix") as server:
        assert [len(server.workers(role)) for role in ("prefill", "decode", "unified")] == [2, 1, 1]
        assert all(server.ok("/v1/completions", {"model": "mix", "prompt": "a"})["choices"] for _ in range(4))


@pytest.mark.parametrize("command", ["serve", "up"])
class TestFailureToStart:
    def test_missing_model(self, command, tmp_path):
        assert "absent" in failure_line(command, "--model-path", tmp_path / "absent", "--port", 0)

    def test_busy_port(self, command, tiny_model):
        with socket.create_server(("127.0.0.1", 0)) as busy:
            port = busy.getsockname()[1]
            assert f"port {port} on 127.0.0.1 is already in use" in failure_line(
                command, "--model", tiny_model, "--port", port
            )

    @pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
    def test_damaged_file(self, command, tiny_model, tmp_path, name):
        model = shutil.copytree(tiny_model, tmp_path / "model")
        (model / name).write_bytes((model / name).read_bytes()[:200])
        assert name in failure_line(command, "--model-path", model, "--port", 0)

    @pytest.mark.parametrize("flags", ["--page-size 0", "--context-length 99999", "--max-total-tokens 99999999999"])
    def test_impossible_size(self, command, tiny_model, flags):
        assert flags.split()[0] in failure_line(command, "--model-path", tiny_model, "--port", 0, *flags.split())


def test_route_and_chat_say_what_is_missing():
    assert "--decode" in failure_line("up", "--model", "any", "--decode", 0)
    assert "not a server's URL" in failure_line("route", "--worker-urls", "localhost:1")
    assert "baton up" in failure_line("chat", "--url", "http://127.0.0.1:1", "hello")


def test_a_small_pool_refuses_only_what_can_never_fit(tiny_model):
    with serve(tiny_model, "--max-total-tokens", 64) as server:
        assert len(server.generate([5] * 60, max_new_tokens=5, ignore_eos=True)["output_ids"]) == 5
        cut = server.generate([5] * 60, max_new_tokens=500, temperature=0)["meta_info"]["finish_reason"]
        assert cut == {"type": "length", "length": 5}
        for prompt, params in [([5] * 65, {}), ([5] * 60, {"max_new_tokens": 6, "ignore_eos": True})]:
            status, reply = server.call("/generate", {"input_ids": prompt, "sampling_params": params})
            assert status == 400 and "KV pool of 64 tokens" in reply["error"]["message"]


def test_the_watchdog_ends_a_worker_whose_step_does_not():
    with serve(REAL_MODEL, "--watchdog-timeout", 0.1, "--chunked-prefill-size", -1, "--threads", 1) as server:
        status, reply = server.call("/generate", {"input_ids": [5] * 8000})
        assert status == 500 and "--watchdog-timeout" in reply["error"]["message"]
        assert server.process.wait(10) == 1
