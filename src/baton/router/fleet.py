"""The router's workers, and which of them get a request."""

import time
from collections.abc import Collection, Sequence
from itertools import product
from typing import NamedTuple

from baton.config import Role, RouterConfig
from baton.errors import RequestError
from baton.fingerprint import Fingerprint, describe_mismatch
from baton.router.member import Member
from baton.router.policies import make_policy
from baton.router.standard import Standard

_SUSPICION_S = 10.0  # for which two workers are not paired after a handoff between them has failed


class Placement(NamedTuple):
    answerer: Member
    prefill: Member | None  # None: the answerer reads the prompt too


class Wish(NamedTuple):
    """What one request needs of its placement."""

    chunks: Sequence[bytes] = ()
    avoided: Collection[Placement] = ()
    identity: Fingerprint | None = None  # of the model that began its answer
    must_split: bool = False
    adapters: Collection[str] = ()


class Fleet:
    def __init__(self, members: Sequence[Member], config: RouterConfig) -> None:
        self.members = list(members)
        self.leaving: list[Member] = []  # removed, and still finishing their requests
        self.standard = Standard()
        self._always_split = config.handoff == "always"
        self._pick_unified = make_policy(config.policy, config)
        self._pick_decode = make_policy(config.decode_policy or config.policy, config)
        self._pick_prefill = make_policy(config.prefill_policy or config.policy, config)
        self._suspected_until: dict[Placement, float] = {}

    @property
    def can_serve(self) -> bool:
        return bool(self._options(Wish()))

    def find(self, url: str) -> Member | None:
        return next((member for member in self.members if member.url == url.rstrip("/")), None)

    def is_serving(self, member: Member) -> bool:
        return not self._own_problem(member)

    def adapters_among(self, names: Collection[str]) -> list[str]:
        """Those that a worker has. For any other name, a worker has the right error."""
        held = (member.holdings.adapters for member in self.members if names and self.is_serving(member))
        return sorted({name for adapters in held for name in adapters if name in names})

    def informants(self) -> list[Member]:
        """The workers that can tell about the model, which takes none of its memory."""
        released = [member for member in self.members if member.is_up and member.holdings.released]
        current = [member for member in released if not self.standard.lag_of(member.holdings)]
        return current if current and not self.can_serve else self.answerers()

    def place(self, wish: Wish) -> Placement | None:
        if not (options := self._options(wish)):
            return None
        pick = self._pick_decode if any(member.role == "decode" for member in options) else self._pick_unified
        answerer = pick(list(options), wish.chunks)
        return Placement(answerer, self._pick_prefill(options[answerer], wish.chunks) if options[answerer] else None)

    def answerers(self) -> list[Member]:
        """The workers that can answer a request now. If there are none, the error says why."""
        if options := self._options(Wish()):
            return list(options)
        problems = (
            f"the {member.role} worker at {member.url} is out: {problem}"
            for member in self.members
            if (problem := self.problem_of(member))
        )
        lack = "--handoff always needs a worker of each role" if self.members else "none has been added"
        raise RequestError(f"no worker can serve: {next(problems, lack)}", status=503)

    def suspect(self, placement: Placement) -> None:
        now = time.monotonic()
        self._suspected_until = {each: until for each, until in self._suspected_until.items() if until > now}
        self._suspected_until[placement] = now + _SUSPICION_S

    def problem_of(self, member: Member) -> str | None:
        """Why a worker gets no requests: a reason of its own, or that it agrees with no worker of the other role."""
        if problem := self._own_problem(member):
            return problem
        pairs = [pair for pair in product(self._serving("prefill"), self._serving("decode")) if member in pair]
        mismatches = [describe_mismatch(prefill.identity(), decode.identity()) for prefill, decode in pairs]
        return mismatches[0] if mismatches and all(mismatches) else None

    def _own_problem(self, member: Member) -> str | None:
        if member.problem or member.info.is_draining:
            return member.problem or "it is draining"
        if lag := self.standard.lag_of(member.holdings):
            return f"{lag}; {member.setback.reason if member.setback else 'it is catching up'}"
        if released := member.holdings.released:
            return f"it has released its {' and '.join(sorted(released))}; call /resume_memory_occupation"
        return None

    def _options(self, wish: Wish) -> dict[Member, list[Member]]:
        """Each worker that may answer, with the prefill workers that may serve it. With none it works alone."""
        adapters, now = wish.adapters, time.monotonic()
        prefills, decodes = self._serving("prefill", adapters), self._serving("decode", adapters)
        may_work_alone = not (self._always_split or wish.must_split)
        options: dict[Member, list[Member]] = {}
        alone = self._serving("unified", adapters) + ([] if decodes else prefills)
        for decode in decodes:
            partners = [prefill for prefill in prefills if prefill.identity(adapters) == decode.identity(adapters)]
            usable = [prefill for prefill in partners if (decode, prefill) not in wish.avoided]
            trusted = [prefill for prefill in usable if self._suspected_until.get(Placement(decode, prefill), 0) < now]
            if trusted or (usable and not may_work_alone):
                options[decode] = trusted or usable
            elif partners or not prefills:  # a mismatch is a mistake to report, and not one to work around
                alone.append(decode)
        if may_work_alone:
            options |= {member: [] for member in alone if (member, None) not in wish.avoided}
        return {
            member: partners
            for member, partners in options.items()
            if wish.identity in (None, member.identity(adapters))
        }

    def _serving(self, role: Role, adapters: Collection[str] = ()) -> list[Member]:
        serving = (member for member in self.members if member.role == role and self.is_serving(member))
        return [member for member in serving if all(name in member.holdings.adapters for name in adapters)]
