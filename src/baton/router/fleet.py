"""The router's workers, and which of them get a request."""

import logging
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from baton.config import Role, RouterConfig
from baton.errors import RequestError
from baton.fingerprint import Fingerprint, describe_mismatch
from baton.router.exhaustion import Exhaustion
from baton.router.member import Holdings, Member
from baton.router.policies import make_policy
from baton.router.rotation import Rotation, WorkerView, differing_field
from baton.router.standard import Standard, Weights

logger = logging.getLogger(__name__)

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
        self.members: list[Member] = []
        self.exhaustion = Exhaustion()
        self.leaving: list[Member] = []  # removed, and still finishing their requests
        self.standard = Standard()
        self._always_split = config.handoff == "always"
        self.rotation = Rotation(self._always_split)
        self._pick_unified = make_policy(config.policy, config)
        self._pick_decode = make_policy(config.decode_policy or config.policy, config)
        self._pick_prefill = make_policy(config.prefill_policy or config.policy, config)
        self._suspected_until: dict[Placement, float] = {}
        self._logged_problems: dict[Member, str | None] = {}
        for member in members:
            self.add(member)

    @property
    def can_serve(self) -> bool:
        return bool(self._options(Wish()))

    def add(self, member: Member) -> None:
        member.exhaustion = self.exhaustion
        self.members.append(member)

    def find(self, url: str) -> Member | None:
        return next((member for member in self.members if member.url == url.rstrip("/")), None)

    def is_serving(self, member: Member) -> bool:
        return self.is_ready(member) and self.rotation.serving is not None and not self._difference(member)

    def is_ready(self, member: Member) -> bool:
        """It could take a request, if its model were in rotation."""
        return not self._own_problem(member)

    def is_current(self, member: Member) -> bool:
        """It has the model in rotation, with every change. It may be draining, or have released its memory."""
        return member.is_up and not self.lag_of(member) and not self._difference(member)

    def lag_of(self, member: Member) -> str | None:
        """What it lacks of the changes. Another model need not have the adapters that it cannot load."""
        desired = self.rotation.desired
        is_excused = member.setback and desired and differing_field(desired, self._model_of(member))
        return self.standard.lag_of(member.holdings, may_lack_adapters=bool(is_excused))

    def review(self) -> None:
        """Bring the choice of the model up to date with the workers, and log each new reason for one to be out."""
        if any(member.is_quiet for member in self.members):  # the deployment is stopping
            return
        views = [
            WorkerView(self._model_of(member), member.role, self.is_ready(member), member.info.is_draining)
            for member in self.members
        ]
        if self.rotation.review(views, time.monotonic(), all(member.has_been_probed for member in self.members)):
            ready = (member for member, view in zip(self.members, views, strict=True) if view.is_ready)
            self._forget_earlier_model([member.holdings for member in ready if not self._difference(member)])
        self._log_problems()

    def set_weights(self, weights: Weights, earlier: Sequence[Holdings]) -> None:
        """After an update. `earlier` is what the workers in rotation had before it."""
        desired, fallback = self.rotation.desired, self.rotation.fallback
        if desired and fallback and desired["weights"] != fallback["weights"]:
            self.rotation.keep_fallback("its weights have been updated")
            self._forget_earlier_model(earlier)
        self.standard.set_weights(weights, earlier)
        self.rotation.set_weights(weights.digest)

    def adapters_among(self, names: Collection[str]) -> list[str]:
        """Those that a worker has. For any other name, a worker has the right error."""
        held = (member.holdings.adapters for member in self.members if names and self.is_serving(member))
        return sorted({name for adapters in held for name in adapters if name in names})

    def informants(self) -> list[Member]:
        """The workers that can tell about the model, which takes none of its memory."""
        released = [member for member in self.members if member.is_up and member.holdings.released]
        current = [member for member in released if self.is_current(member)]
        return current if current and not self.can_serve else self.answerers()

    def place(self, wish: Wish) -> Placement | None:
        if not (options := self._reviewed_options(wish)):
            return None
        pick = self._pick_decode if any(member.role == "decode" for member in options) else self._pick_unified
        answerer = pick(list(options), wish.chunks)
        return Placement(answerer, self._pick_prefill(options[answerer], wish.chunks) if options[answerer] else None)

    def answerers(self) -> list[Member]:
        """The workers that can answer a request now. If there are none, the error says why."""
        if options := self._reviewed_options(Wish()):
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
        """Why a worker gets no requests."""
        if problem := self._own_problem(member) or self._difference(member):
            return problem
        if self.rotation.serving or not self._always_split:
            return None
        other_role = {"prefill": "decode", "decode": "prefill"}.get(member.role)
        others = [each for each in self.members if each.role == other_role and self.is_ready(each)]
        pairs = [(member, other) if member.role == "prefill" else (other, member) for other in others]
        mismatches = [describe_mismatch(*map(self._model_of, pair)) for pair in pairs]
        return mismatches[0] if mismatches and all(mismatches) else None

    def _difference(self, member: Member) -> str | None:
        serving, own = self.rotation.serving, self._model_of(member)
        if serving is None or own == serving or not (field := differing_field(serving, own)):
            return None
        return f"it is on standby: its {field} is {own.get(field)!r}, and that in rotation is {serving.get(field)!r}"

    def _model_of(self, member: Member) -> Fingerprint:
        """As it is once the worker has caught up."""
        standard = self.standard
        model = member.identity(name for name in member.holdings.adapters if not standard.has_set_adapter(name))
        if standard.weights and standard.covers(member.holdings):
            model["weights"] = standard.weights.digest
        return model

    def _forget_earlier_model(self, successors: Sequence[Holdings]) -> None:
        """Drop the changes that do not apply to the model that has taken over."""
        if successors and not any(map(self.standard.covers, successors)):
            self.standard.forget_weights()
        for name in [name for name in self.standard.adapters if any(name not in each.adapters for each in successors)]:
            logger.warning("the adapter %r is dropped, since the new model's workers cannot load it", name)
            del self.standard.adapters[name]

    def _log_problems(self) -> None:
        """A worker that goes down logs that itself."""
        earlier = self._logged_problems
        self._logged_problems = {member: self.problem_of(member) for member in self.members if member.is_up}
        for member, problem in self._logged_problems.items():
            if problem == earlier.get(member):
                continue
            if problem is None:
                logger.info("the %s worker at %s is in rotation", member.role, member.url)
                continue
            level = logging.WARNING if member.setback or self.is_ready(member) else logging.INFO
            logger.log(level, "the %s worker at %s is out of rotation: %r", member.role, member.url, problem)

    def _own_problem(self, member: Member) -> str | None:
        if member.problem or member.info.is_draining:
            return member.problem or "it is draining"
        if lag := self.lag_of(member):
            return f"{lag}; {member.setback.reason if member.setback else 'it is catching up'}"
        if released := member.holdings.released:
            return f"it has released its {' and '.join(sorted(released))}; call /resume_memory_occupation"
        if self.standard.is_paused not in (None, member.info.is_paused):
            return f"it has missed /{'continue' if member.info.is_paused else 'pause'}_generation"
        return None

    def _reviewed_options(self, wish: Wish) -> dict[Member, list[Member]]:
        if options := self._options(wish):
            return options
        self.review()
        return self._options(wish)

    def _options(self, wish: Wish) -> dict[Member, list[Member]]:
        """Each worker that may answer, with the prefill workers that may serve it. With none it works alone."""
        adapters, now = wish.adapters, time.monotonic()
        prefills, decodes = self._serving("prefill", wish), self._serving("decode", wish)
        may_work_alone = not (self._always_split or wish.must_split)
        options: dict[Member, list[Member]] = {}
        alone = self._serving("unified", wish) + ([] if decodes else prefills)
        for decode in decodes:
            partners = [prefill for prefill in prefills if prefill.identity(adapters) == decode.identity(adapters)]
            usable = [prefill for prefill in partners if (decode, prefill) not in wish.avoided]
            trusted = [prefill for prefill in usable if self._suspected_until.get(Placement(decode, prefill), 0) < now]
            if trusted or (usable and not may_work_alone):
                options[decode] = trusted or usable
            else:
                alone.append(decode)
        if may_work_alone:
            options |= {member: [] for member in alone if (member, None) not in wish.avoided}
        return options

    def _serving(self, role: Role, wish: Wish) -> list[Member]:
        """An answer that has begun goes on under its own model, whether or not that is still in rotation."""

        def suits(member: Member) -> bool:
            if wish.identity:
                return self.is_ready(member) and member.identity(wish.adapters) == wish.identity
            return self.is_serving(member) and all(name in member.holdings.adapters for name in wish.adapters)

        members = [member for member in self.members if member.role == role and suits(member)]
        return [member for member in members if not member.is_paused] or members  # one may be paused directly
