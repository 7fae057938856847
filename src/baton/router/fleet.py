"""The router's workers, and which of them get a request."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from baton.config import Role, RouterConfig
from baton.errors import RequestError
from baton.fingerprint import describe_mismatch
from baton.router.member import Member
from baton.router.policies import make_policy


class Placement(NamedTuple):
    answerer: Member  # a decode or a unified worker
    prefill: Member | None


class Fleet:
    def __init__(self, members: Sequence[Member], config: RouterConfig) -> None:
        self.members = list(members)
        self._always_split = config.handoff == "always"
        self._pick_answerer = make_policy(config.policy)
        self._pick_prefill = make_policy(config.policy)

    def answerers(self) -> list[Member]:
        """The workers that can answer a request now. If there are none, the error says why."""
        paired = [decode for decode in self._healthy("decode") if self._partners(decode)]
        if answerers := paired + ([] if self._always_split else self._healthy("unified")):
            return answerers
        problems = [
            *(
                f"the {member.role} worker at {member.url} is down: {member.problem}"
                for member in self.members
                if not member.healthy
            ),
            *(_mismatch(prefill, decode) for prefill in self._healthy("prefill") for decode in self._healthy("decode")),
        ]
        raise RequestError(f"no worker can serve: {next(filter(None, problems), 'a role has none')}", status=503)

    def place(self, needs_decode: bool) -> Placement:
        answerer = self._pick_answerer(self.answerers())
        if answerer.role != "decode":
            return Placement(answerer, None)
        prefill = self._pick_prefill(self._partners(answerer))
        return Placement(answerer, prefill) if needs_decode else Placement(prefill, None)

    def problem_of(self, member: Member) -> str | None:
        """Why a worker gets no requests: it is down, or it agrees with no worker of the other role."""
        prefills, decodes = self._healthy("prefill"), self._healthy("decode")
        mismatches = [_mismatch(*pair) for pair in product(prefills, decodes) if member in pair]
        return member.problem or (mismatches[0] if mismatches and all(mismatches) else None)

    def _healthy(self, role: Role) -> list[Member]:
        return [member for member in self.members if member.role == role and member.healthy]

    def _partners(self, decode: Member) -> list[Member]:
        return [prefill for prefill in self._healthy("prefill") if prefill.identity == decode.identity]


def _mismatch(prefill: Member, decode: Member) -> str | None:
    return describe_mismatch(prefill.identity, decode.identity)
