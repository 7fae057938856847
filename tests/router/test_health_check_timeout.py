"""--health-check-timeout-secs decides how long a frozen worker stays in rotation."""

import signal

from tests.servers import Server, serve, wait_until


def test_a_frozen_worker_is_dropped_only_by_the_router_whose_timeout_has_passed(tiny_model):
    def route(worker, *flags):
        return Server("route", "--worker-urls", worker.url, *flags, patient=False)

    def problem(router):
        return router.ok("/workers")["workers"][0]["problem"]

    with (
        serve(tiny_model) as worker,
        route(worker) as default,
        route(worker, "--health-check-timeout-secs", 600) as lenient,
    ):
        wait_until(lambda: problem(default) is None and problem(lenient) is None)
        worker.process.send_signal(signal.SIGSTOP)
        try:
            # The default timeout passes twice, so the lenient router would have given up too if it ignored its flag.
            wait_until(lambda: problem(default) == "it has stopped answering", 30)
            added = default.ok("/add_worker", {"url": f"{worker.url}/again"})
            assert added["problem"] == "it has stopped answering"
            assert problem(lenient) is None
        finally:
            worker.process.send_signal(signal.SIGCONT)
        wait_until(lambda: problem(default) is None, 30)
