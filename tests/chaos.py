"""Real workers under load, while they are killed, frozen and restarted: `python -m tests.chaos`.

Meanwhile an operator pauses generation and updates the weights, some clients stop reading, and a worker with another
precision waits on standby. Every answer must be exactly that of the weights which were current while it ran.
"""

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

import numpy as np
import psutil
import safetensors.numpy

from tests.features import FEATURES, GENERATE, comparable, from_stream
from tests.namespaces import launch, two_hosts
from tests.servers import PLAIN_FLAGS, REAL_MODEL, free_port, serve, wait_until

CLIENTS = 6
CANCELLED_SHARE = 0.2
STALLED_SHARE = 0.04
HANG_S = 90
UNREAD_S = 12  # after which the router drops a client that does not read; an update may have to wait that long
ROUTER = (
    *(sys.executable, "-c"),
    f"from baton import limits; limits.MAX_UNREAD_SECONDS = {UNREAD_S}\nfrom baton.cli import main; main()",
)
NORM = "model.norm.weight"
# Its stream is larger than a connection's buffers.
BULKY = {"text": "Go", "sampling_params": {"max_new_tokens": 72, "ignore_eos": True, "sampling_seed": 0}}
BULKY |= {"return_logprob": True, "top_logprobs_num": 128}
# What a process may gain between the end of the warm-up and the end of the run.
MEMORY_SLACK_BYTES, DESCRIPTOR_SLACK = 24 * 2**20, 16
LOOPBACK = SimpleNamespace(address="127.0.0.1", prefix=(), entered=nullcontext)


def make_cases(rng):
    cases = [FEATURES[name] for name in ("chat samples", "chat schema", "chat stop", "prompt list", "regex", "batch")]
    for seed in range(18):
        params = {"max_new_tokens": rng.randint(8, 48), "sampling_seed": seed, "presence_penalty": seed % 2}
        prompt = rng.choices(range(1000, 30000), k=rng.randint(20, 200))
        cases.append((GENERATE, {"input_ids": prompt, "sampling_params": params, "return_logprob": True}))
    return [*cases, (GENERATE, BULKY)]


def make_updates(server):
    """Two sets of weights: the checkpoint's, and those with another final norm."""
    norm = np.array(server.ok("/get_weights_by_name", {"name": NORM, "truncate_size": 2**20}), np.float32)
    return [safetensors.numpy.save({NORM: norm * scale}) for scale in (1, 0.5)]


def push(server, update):
    headers = {"Content-Type": "application/octet-stream"}
    return server.call("/update_weights_from_tensor?weight_version=default", update, headers=headers)


class Worker:
    def __init__(self, host, role, key, is_mortal, flags=()):
        self.host, self.role, self.is_mortal = host, role, is_mortal
        self.is_out = False
        self._flags = ("serve", "--model-path", REAL_MODEL, "--max-total-tokens", 1024, "--cluster-key", key, *flags)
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
            self.updates, self.expected = make_updates(plain), []
            for update in self.updates:
                assert push(plain, update)[0] == 200
                self.expected.append([comparable(plain.ok(*case)) for case in self.cases])
        assert self.expected[0] != self.expected[1]
        self.versions = [{0}]  # each entry has those that may be serving, from when it is added until the next is
        # One worker of each role is only ever frozen, so that a leak has the whole run to show in it.
        key, placed = secrets.token_hex(), zip(hosts, ("prefill", "decode"), strict=True)
        self.workers = [Worker(host, role, key, is_mortal) for host, role in placed for is_mortal in (False, True)]
        self.stray = Worker(hosts[0], "decode", key, is_mortal=False, flags=("--quantization", "int8"))
        for worker in (*self.workers, self.stray):
            stack.callback(lambda worker=worker: worker.server.__exit__())
        flags = [word for worker in self.workers for word in (f"--{worker.role}", worker.server.ready().url)]
        self.router = stack.enter_context(launch(hosts[0], "route", *flags, "--cluster-key", key, command=ROUTER))
        self.router.ok("/workers", {"url": self.stray.server.ready().url})

    def load(self, seconds, with_faults):
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS + 1 + len(self.workers)) as pool:
            tasks = [pool.submit(self._inside, self._client, deadline, self.rng.random()) for _ in range(CLIENTS)]
            tasks.append(pool.submit(self._inside, self._operator, deadline, self.rng.random()))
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

    def _living(self):
        """One of these is always spared, so the stray worker never has a reason to serve."""
        healthy = {worker["url"] for worker in self.router.ok("/workers")["workers"] if worker["healthy"]}
        assert self.stray.server.url not in healthy
        return [worker for worker in self.workers if not worker.is_out and worker.server.url in healthy]

    def _operator(self, deadline, seed):
        rng = random.Random(seed)
        while time.monotonic() + (wait_s := rng.uniform(2, 12)) < deadline:
            time.sleep(wait_s)
            if rng.random() < 0.5:
                self.router.ok("/pause_generation", {"mode": rng.choice(["in_place", "retract"])})
                time.sleep(rng.uniform(0.2, 5))
                self.router.ok("/continue_generation", {})
                self.counts["pauses"] += 1
                continue
            [old] = self.versions[-1]
            self.versions.append({0, 1})
            status, reply = push(self.router, self.updates[1 - old])
            assert status in (200, 502) and any(worker["success"] for worker in reply["workers"]), reply
            self.versions.append({1 - old})
            self.counts["updates"] += 1

    def _strike(self, pool):
        living = self._living()
        if self.hosts[0] is not LOOPBACK and self.rng.random() < 0.3:
            wait_until(lambda: self._living() == self.workers, 60)
            self.counts["links cut"] += 1
            self.hosts[1].cut()
            time.sleep(self.rng.uniform(1, 10))
            self.hosts[1].mend()
            wait_until(lambda: self._living() == self.workers, 60)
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
            stalls = rng.random() < STALLED_SHARE
            index = -1 if stalls else rng.randrange(len(self.cases) - 1)
            path, body = self.cases[index]
            body, started = body | {"cache_salt": rng.choice(["", secrets.token_hex(4)])}, time.monotonic()
            try:
                since = len(self.versions) - 1
                if not isinstance(outcome := (self._stall if stalls else self._ask)(rng, path, body), str):
                    expected = [self.expected[version][index] for version in set().union(*self.versions[since:])]
                    outcome = "exact" if comparable(outcome) in expected else "wrong"
            except (AssertionError, OSError, KeyError) as error:
                print(f"{path} failed: {error!r}", file=sys.stderr)
                outcome = "failed"
            with _COUNTING:
                self.counts[outcome] += 1
                self.counts["slowest s"] = max(self.counts["slowest s"], round(time.monotonic() - started))

    def _stall(self, rng, path, body):
        """Stops reading for a while, or for good."""
        if rng.random() < 0.5:
            with self.router.send_only(path, body | {"stream": True}):
                time.sleep(rng.uniform(1, 2 * UNREAD_S))
            return "never read"
        first = next(events := self.router.events(path, body))
        time.sleep(rng.uniform(1, UNREAD_S / 2))
        return from_stream(path, [first, *events])

    def _ask(self, rng, path, body):
        """The answer, or what became of the request instead."""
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
        return answer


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
        counts["dropped for not reading"] = run.router.log.count("read none of its reply")
        assert run.stray.server.stats()["computed_tokens"] == 0
        if counts["failed"] or counts["wrong"]:
            print(run.router.log, file=sys.stderr)
    print(", ".join(f"{count} {name}" for name, count in sorted(counts.items())))
    for name in before:
        (memory, descriptors), (memory_after, descriptors_after) = before[name], after[name]
        print(f"{name}: {memory >> 20} to {memory_after >> 20} MiB, {descriptors} to {descriptors_after} descriptors")
        assert memory_after <= memory + MEMORY_SLACK_BYTES and descriptors_after <= descriptors + DESCRIPTOR_SLACK
    assert not counts["wrong"] and not counts["failed"] and counts["slowest s"] < HANG_S
    assert counts["exact"] and counts["seen to be split"] and counts["resumed"] and counts["pauses"] + counts["updates"]
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--namespaces", action="store_true", help="put the roles on two hosts, and cut the link too")
    run_chaos(**vars(parser.parse_args()))
