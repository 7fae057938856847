"""Real workers under load, while they are killed, frozen and restarted: `python -m tests.chaos`."""

import argparse
import random
import secrets
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from itertools import islice
from types import SimpleNamespace

import psutil

from tests.namespaces import two_hosts
from tests.servers import BATON, PLAIN_FLAGS, REAL_MODEL, Server, free_port, serve, wait_until
from tests.serving.features import FEATURES, GENERATE, comparable, from_stream

CLIENTS = 6
CANCELLED_SHARE = 0.2
HANG_S = 90
# What a process may gain between the end of the warm-up and the end of the run.
MEMORY_SLACK_BYTES, DESCRIPTOR_SLACK = 24 * 2**20, 16
LOOPBACK = SimpleNamespace(address="127.0.0.1", prefix=(), entered=nullcontext)


def make_cases(rng):
    cases = [FEATURES[name] for name in ("chat samples", "chat schema", "chat stop", "prompt list", "regex", "batch")]
    for seed in range(18):
        params = {"max_new_tokens": rng.randint(8, 48), "sampling_seed": seed, "presence_penalty": seed % 2}
        prompt = rng.choices(range(1000, 30000), k=rng.randint(20, 200))
        cases.append((GENERATE, {"input_ids": prompt, "sampling_params": params, "return_logprob": True}))
    return cases


def launch(host, *arguments, port=None):
    server = Server(*arguments, "--host", host.address, command=(*host.prefix, *BATON), port=port)
    server.url = f"http://{host.address}:{server.port}"
    return server


class Worker:
    def __init__(self, host, role, key, is_mortal):
        self.host, self.role, self.is_mortal = host, role, is_mortal
        self.is_out = False
        self._flags = ("serve", "--model-path", REAL_MODEL, "--max-total-tokens", 1024, "--cluster-key", key)
        self._flags += ("--disaggregation-mode", role, "--disaggregation-bootstrap-port", free_port())
        self.server = launch(host, *self._flags)

    def suffer(self, fault, seconds):
        self.server.process.send_signal(fault)
        time.sleep(seconds)
        if fault == signal.SIGSTOP:
            self.server.process.send_signal(signal.SIGCONT)
        else:
            self.server.process.wait()
            self.server.__exit__()
            self.server = launch(self.host, *self._flags, port=self.server.port)
        self.server.ready()


class Run:
    def __init__(self, hosts, rng, stack):
        self.hosts, self.rng, self.counts = hosts, rng, Counter()
        self.cases = make_cases(rng)
        with serve(REAL_MODEL, *PLAIN_FLAGS) as plain:
            self.expected = [comparable(plain.ok(*case)) for case in self.cases]
        # One worker of each role is only ever frozen, so that a leak has the whole run to show in it.
        key, placed = secrets.token_hex(), zip(hosts, ("prefill", "decode"), strict=True)
        self.workers = [Worker(host, role, key, is_mortal) for host, role in placed for is_mortal in (False, True)]
        for worker in self.workers:
            stack.callback(lambda worker=worker: worker.server.__exit__())
        flags = [word for worker in self.workers for word in (f"--{worker.role}", worker.server.ready().url)]
        self.router = stack.enter_context(launch(hosts[0], "route", *flags, "--cluster-key", key))

    def load(self, seconds, with_faults):
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS + len(self.workers)) as pool:
            tasks = [pool.submit(self._inside, self._client, deadline, self.rng.random()) for _ in range(CLIENTS)]
            while with_faults and time.monotonic() < deadline:
                time.sleep(self.rng.uniform(1, 6))
                tasks += self._strike(pool)
            for task in tasks:
                task.result()
        for worker in self.workers:
            worker.server.wait_until_idle(10)

    def usage(self):
        lasting = {"router": self.router} | {each.role: each.server for each in self.workers if not each.is_mortal}
        processes = {name: psutil.Process(server.process.pid) for name, server in lasting.items()}
        # Shared memory is left out: a peer's pool counts there for as long as its pages are mapped.
        private = {name: (info := process.memory_info()).rss - info.shared for name, process in processes.items()}
        return {name: (private[name], process.num_fds()) for name, process in processes.items()}

    def _inside(self, function, *arguments):
        with self.hosts[0].entered():
            function(*arguments)

    def _strike(self, pool):
        living = [worker for worker in self.workers if not worker.is_out]
        if self.hosts[0] is not LOOPBACK and self.rng.random() < 0.3:
            wait_until(lambda: not any(worker.is_out for worker in self.workers), 60)
            self.counts["links cut"] += 1
            self.hosts[1].cut()
            time.sleep(self.rng.uniform(1, 10))
            self.hosts[1].mend()
            wait_until(lambda: all(worker["healthy"] for worker in self.router.ok("/workers")["workers"]), 30)
        elif len(living) > 1:
            worker = self.rng.choice(living)
            fault = self.rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
            fault, worker.is_out = fault if worker.is_mortal else signal.SIGSTOP, True
            self.counts[fault.name] += 1
            return [pool.submit(self._inside, self._hurt, worker, fault, self.rng.uniform(0.5, 8))]
        return []

    def _hurt(self, worker, fault, seconds):
        worker.suffer(fault, seconds)
        worker.is_out = False

    def _client(self, deadline, seed):
        rng = random.Random(seed)
        while time.monotonic() < deadline:
            index = rng.randrange(len(self.cases))
            path, body = self.cases[index]
            body, started = body | {"cache_salt": rng.choice(["", secrets.token_hex(4)])}, time.monotonic()
            try:
                outcome = self._ask(rng, path, body, self.expected[index])
            except (AssertionError, OSError, KeyError) as error:
                print(f"{path} failed: {error!r}", file=sys.stderr)
                outcome = "failed"
            with _COUNTING:
                self.counts[outcome] += 1
                self.counts["slowest s"] = max(self.counts["slowest s"], round(time.monotonic() - started))

    def _ask(self, rng, path, body, expected):
        events = self.router.events(path, body | {"stream_options": {"include_usage": True}})
        if rng.random() < CANCELLED_SHARE:
            if rng.random() < 0.5:
                list(islice(events, rng.randint(1, 4)))
                events.close()
            else:
                with self.router.send_only(path, body):
                    time.sleep(rng.uniform(0, 0.3))
            return "cancelled"
        answer = from_stream(path, list(events)) if rng.random() < 0.7 else self.router.ok(path, body)
        if isinstance(answer, dict) and answer.get("meta_info", {}).get("transferred_tokens"):
            with _COUNTING:
                self.counts["seen to be split"] += 1
        return "exact" if comparable(answer) == expected else "wrong"


_COUNTING = threading.Lock()


def run_chaos(seconds, *, seed=0, namespaces=False):
    with ExitStack() as stack:
        hosts = stack.enter_context(two_hosts()) if namespaces else (LOOPBACK, LOOPBACK)
        stack.enter_context(hosts[0].entered())
        run = Run(hosts, random.Random(seed), stack)
        run.load(max(seconds / 20, 15), with_faults=False)
        before = run.usage()
        run.load(seconds, with_faults=True)
        after, counts = run.usage(), run.counts
        counts["resumed"] = run.router.log.count("is to be resumed")
        if counts["failed"]:
            print(run.router.log, file=sys.stderr)
    print(", ".join(f"{count} {name}" for name, count in sorted(counts.items())))
    for name in before:
        (memory, descriptors), (memory_after, descriptors_after) = before[name], after[name]
        print(f"{name}: {memory >> 20} to {memory_after >> 20} MiB, {descriptors} to {descriptors_after} descriptors")
        assert memory_after <= memory + MEMORY_SLACK_BYTES and descriptors_after <= descriptors + DESCRIPTOR_SLACK
    assert not counts["wrong"] and not counts["failed"] and counts["slowest s"] < HANG_S
    assert counts["exact"] and counts["seen to be split"] and counts["resumed"]
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--namespaces", action="store_true", help="put the roles on two hosts, and cut the link too")
    run_chaos(**vars(parser.parse_args()))
