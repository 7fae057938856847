"""Ways to pick one of several workers."""

import random
from collections.abc import Callable, Sequence
from itertools import count

from baton.config import Policy
from baton.router.member import Member

Pick = Callable[[Sequence[Member]], Member]


def make_policy(name: Policy) -> Pick:
    if name == "random":
        return random.choice
    turns = count()
    return lambda members: members[next(turns) % len(members)]
