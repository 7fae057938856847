"""However a server is told to stop, a stream finishes or hears why not, and the log blames nobody."""

import signal
from functools import partial

import psutil
import pytest

from tests.fleets import GREEDY, SMALL
from tests.servers import serve, up, wait_until

LONG = {"input_ids": [5] * 40, "sampling_params": GREEDY | {"max_new_tokens": 1000}}


def test_sigterm_to_every_process_is_a_quiet_drain(tiny_model):
    with up(tiny_model, *SMALL, "--decode", 2, "--decode-pp-size", 2) as server:
        processes = [parent := psutil.Process(server.process.pid), *parent.children(recursive=True)]
        assert len(processes) == 6  # the router, three leaders and two more ranks
        events = server.events("/generate", LONG)
        next(events)
        for process in reversed(processes):
            process.terminate()
        assert list(events)[-1]["meta_info"]["completion_tokens"] == 1000
        assert server.process.wait(30) == 0
        assert "waiting up to" in server.log
        assert not any(word in server.log for word in ("WARNING", "ERROR", "restarting")), server.log
        assert not psutil.wait_procs(processes[1:], 10)[1]


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGTERM])
@pytest.mark.parametrize("launch", [serve, up])
def test_a_stream_that_must_end_gets_an_error_event(tiny_model, launch, ending):
    hear_hang_ups = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    with launch(tiny_model, *SMALL, "--drain-timeout", 0.2, preexec_fn=hear_hang_ups) as server:
        events = server.events("/generate", LONG)
        next(events)
        server.ok("/pause_generation", {"mode": "in_place"})
        server.process.send_signal(ending)
        assert "shutting down" in list(events)[-1]["error"]["message"]
        assert server.process.wait(30) == 0
        wait_until(lambda: "shutting down" in server.log)
        assert "the client left" not in server.log, server.log
