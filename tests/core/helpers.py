"""Requests for simulated workers, checked against the reference answer."""

from baton.core.request import Request
from tests.simulator.scenario import check_ending

PAGE = 4


def request(name, prompt, new_tokens=3, **options):
    return Request(id=name, prompt=list(prompt), max_new_tokens=new_tokens, **options)


def serve(cluster, worker, *requests, prefill=None):
    for each in requests:
        if prefill:
            cluster.submit_split(each, prefill, worker)
        else:
            cluster.submit(each, worker)
    cluster.clock.run()
    for each in requests:
        check_ending(each, worker.ends[each.id], may_fail=False)
    return [worker.ends[each.id][0].prompt for each in requests]
