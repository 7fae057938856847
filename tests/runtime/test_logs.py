"""Output that goes to a pipe, which may have no reader for a while or for good."""

import fcntl
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.servers import BATON, Endpoint, free_port, wait_until

START = "import logging, sys, traceback, warnings; from baton.runtime import logs\n"
START += "logs.start_logging('info', 'test')\n"
EVERY_KIND = """
for number in range({count}):
    logging.getLogger("baton").info("logged %d %s", number, "x" * 200)
    print("printed", number, "x" * 200)
warnings.warn("warned")
traceback.print_exception(ValueError("traced"))
"""
ENDINGS = {"logs.exit_now(3)": 3, "sys.exit('last words')": 1, "raise ValueError('last words')": 1, "pass": 0}


def start(code, **options):
    return subprocess.Popen([sys.executable, "-c", START + code], stdout=subprocess.PIPE, text=True, **options)


def full_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    return reader, writer


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_healthy_reader_gets_every_line(ending):
    with start(EVERY_KIND.format(count=1000) + ending, stderr=subprocess.STDOUT) as process:
        output = process.communicate(timeout=60)[0]
    for kind in ("logged", "printed"):
        assert re.findall(rf"{kind} (\d+) x{{200}}\n", output) == list(map(str, range(1000)))
    assert "warned" in output and "traced" in output
    assert ("last words" in output) == ("last words" in ending)
    assert process.returncode == ENDINGS[ending]


def test_nothing_waits_for_a_pipe_that_nobody_reads():
    processes = [start(EVERY_KIND.format(count=6000) + ending, stderr=subprocess.PIPE) for ending in ENDINGS]
    try:
        assert [process.wait(60) for process in processes] == list(ENDINGS.values())
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_the_backlog_is_bounded_and_each_line_is_written_or_counted():
    code = """
for number in range(5000):
    logging.warning("line %s", "x" * 1000)
print(logs.dropped_lines_metric().samples[0].value)
input()
"""
    with start(code, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        counted = float(process.stdout.readline())
        log = process.communicate("\n", timeout=60)[1]
    assert len(log) < 1.2 * 2**20
    assert re.findall(r"dropped (\d+) lines, since stderr", log) == [f"{counted:.0f}"]
    assert log.count("WARNING line") + counted == 5000


def test_a_deployment_with_ranks_serves_and_ends_while_its_pipe_is_full(tiny_model):
    port, (reader, writer) = free_port(), full_pipe()
    flags = ("--model-path", tiny_model, "--backend=cpu", "--handoff=always", "--decode-tp-size=2", "--log-level=debug")
    process = subprocess.Popen([*BATON, "up", *flags, f"--port={port}"], stdout=writer, stderr=writer)
    try:
        server = Endpoint(f"http://127.0.0.1:{port}")
        wait_until(server.is_healthy, 120)
        body = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 1}}
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: server.ok("/generate", body), range(20)))
        counts = re.findall(r"^baton:dropped_log_lines_total\{.*\} (\S+)$", server.ok("/metrics"), re.MULTILINE)
        assert counts == ["0.0"] * 3  # the router's and each worker's
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(60) == 0
        assert not psutil.wait_procs(children, 10)[1]
    finally:
        with suppress(OSError):
            process.kill()
        os.close(reader), os.close(writer)
