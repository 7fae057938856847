"""--heartbeat-timeout decides when a silent rank or peer counts as lost."""

from contextlib import contextmanager

import psutil

from tests.servers import serve, together, wait_until


@contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        if process.is_running():
            process.resume()


def test_a_silent_rank_is_lost_after_the_timeout(tiny_model):
    with serve(tiny_model, "--tp-size=2", "--threads=1", "--heartbeat-timeout=4") as server:
        children = psutil.Process(server.process.pid).children()
        [follower] = [child for child in children if "baton.engine.ranks.follower" in child.cmdline()]
        follower.suspend()  # the leader kills it
        wait_until(lambda: "lost rank 1: it has been silent for 4 s" in server.log, 30)


def test_a_silent_peer_is_lost_after_each_workers_own_timeout(tiny_model):
    flags = tiny_model, "--threads=1", "--log-level=debug"
    with (
        serve(
            *flags, "--disaggregation-mode=prefill", "--disaggregation-bootstrap-port=0", "--heartbeat-timeout=4"
        ) as prefill,
        serve(*flags, "--disaggregation-mode=decode", "--heartbeat-timeout=5") as decode,
    ):
        port = prefill.ok("/server_info")["disaggregation_bootstrap_port"]
        body = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 2}}
        body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": port}

        def silence(frozen, watcher, room, seconds):
            together(lambda server: server.ok("/generate", body | {"bootstrap_room": room}), [prefill, decode])
            with suspended(psutil.Process(frozen.process.pid)):
                wait_until(lambda: f"is down: it has been silent for {seconds} s" in watcher.log, 30)
            wait_until(lambda: "is down" in frozen.log)

        silence(prefill, decode, 1, 5)
        silence(decode, prefill, 2, 4)
