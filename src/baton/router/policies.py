"""Ways to pick one of several workers for a prompt."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from baton.config import Policy, RouterConfig
from baton.router.member import Member

Pick = Callable[[Sequence[Member], Sequence[bytes]], Member]


def make_policy(name: Policy, config: RouterConfig) -> Pick:
    turns = count()
    policies: dict[Policy, Pick] = {
        "random": lambda members, chunks: random.choice(members),
        "round_robin": lambda members, chunks: members[next(turns) % len(members)],
        "power_of_two": _lighter_of_two,
        "po2": _lighter_of_two,
        "cache_aware": partial(_best_cache, config),
    }
    return policies[name]


def _lighter_of_two(members: Sequence[Member], chunks: Sequence[bytes]) -> Member:
    return min(random.sample(members, min(len(members), 2)), key=lambda member: member.load)


def _best_cache(config: RouterConfig, members: Sequence[Member], chunks: Sequence[bytes]) -> Member:
    """The longest match among the workers that are not overloaded. With no good match, the lightest worker."""
    least_load = min(member.load for member in members)
    most_load = max(least_load + config.balance_abs_threshold, least_load * config.balance_rel_threshold)

    def merit(member: Member) -> tuple[int, int, float]:
        matched = member.affinity.matched(chunks)
        return matched if matched > config.cache_threshold * len(chunks) else 0, -member.load, -member.affinity.fullness

    best = max((member for member in members if member.load <= most_load), key=merit)
    best.affinity.add(chunks)
    return best
