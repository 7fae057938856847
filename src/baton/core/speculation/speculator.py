"""Decides how many drafts each step checks: the number that gives the most tokens a second, down to none."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from baton.core.costs import CostShape, StepCosts, StepWork
from baton.core.sequence import Sequence
from baton.core.speculation.drafts import NO_DRAFTS, Acceptance, Drafts, ModelDrafter
from baton.core.speculation.ngram import EarlierAnswers, NgramDrafter
from baton.core.step import DraftStep, StepResult

_LEAST_GAIN = 1.03  # costs are noisy, and a step with drafts cannot overlap the next
_LEAST_CHANCE = 0.05
_MODEL_FIRST_GUESS, _WORKER_MEMORY, _SEQUENCE_MEMORY = 0.7, 512, 48
_MODEL_PRIOR_TRIALS = 10  # a draft model that is given up soon falls too far behind to be tried again
_NEAR_TOKENS = 32  # a draft model that lacks no more catches up within a round's first step
_EXPECTED_ANSWER_TOKENS = 256


@dataclass(frozen=True)
class SpeculationLimits:
    vocab_size: int
    max_rows: int
    max_drafts: int = 15  # for one sequence in one step
    max_model_drafts: int = 8
    model_costs: CostShape = field(default_factory=CostShape)
    model_share: float = 0.05  # a guess at a draft step's time, against one of the served model
    remembers_answers: bool = True


class StepLoad(NamedTuple):
    """The next step, before it has drafts."""

    decoding: list[Sequence]
    work: StepWork
    limit_s: float  # by an SLO
    waiting: int  # sequences that are about to join the batch


class _Round(NamedTuple):
    sequences: list[Sequence]
    draft_count: int


class _SequenceDrafters(NamedTuple):
    ngram: NgramDrafter
    model_acceptance: Acceptance


class Speculator:
    def __init__(self, limits: SpeculationLimits, costs: StepCosts, model: ModelDrafter | None = None) -> None:
        self.model = model
        self.effects: list[DraftStep] = []
        self._limits = limits
        self._costs, self._model_costs = costs, StepCosts(limits.model_costs)
        self._earlier = EarlierAnswers()
        self._model_acceptance = Acceptance(_MODEL_FIRST_GUESS, _WORKER_MEMORY, _MODEL_PRIOR_TRIALS)
        self._drafters: dict[Sequence, _SequenceDrafters] = {}
        self._has_run_round = False  # since the latest step was planned
        self._least_chance = _LEAST_CHANCE  # that a draft needed in the latest step

    @property
    def steps_in_flight(self) -> int:
        return self.model.steps_in_flight if self.model else 0

    # Planning

    def would_draft(self, load: StepLoad, running: list[Sequence]) -> bool:
        """Whether to wait for the step in flight, since drafts can follow only tokens that are known."""
        counts, rate = self._best_counts(proposals := self._proposals(load), load)
        return bool(counts or self._best_round(proposals, load, rate).sequences or self._lagging(running, load.waiting))

    def start_round(self, load: StepLoad, running: list[Sequence]) -> bool:
        """Has the draft model run before the next step, if that pays. Returns whether it does."""
        if self.model is None or self._has_run_round:
            return False
        proposals = self._proposals(load)
        drafting, draft_count = self._best_round(proposals, load, self._best_counts(proposals, load)[1])
        plans = self.model.plan_round(drafting, draft_count, self._lagging(running, load.waiting))
        self.effects += map(DraftStep, plans)
        self._has_run_round = bool(plans)
        return bool(plans)

    def choose(self, load: StepLoad) -> dict[Sequence, list[int]]:
        """The drafts that the step is to check."""
        proposals = self._proposals(load)
        counts, _ = self._best_counts(proposals, load)
        self._has_run_round = False
        return {sequence: proposals[sequence].tokens[:count] for sequence, count in counts.items()}

    # Events

    def on_tokens(self, sequence: Sequence, count: int) -> None:
        """The sequence has taken this many tokens."""
        acceptance = self._drafters_of(sequence).model_acceptance
        if self.model and (drafts := self.model.drafts_of(sequence)):
            for draft, token in zip(drafts, sequence.tokens[-count:], strict=False):
                acceptance.record(draft == token)
                if draft != token:
                    break
            self.model.rewind(sequence)
        elif self.model:
            acceptance.age()
        self._propose_to_grammar(sequence)

    def finish_step(self) -> None:
        self._model_costs.count_step()
        self._model_acceptance.age()

    def finish_draft_step(self, result: StepResult, seconds: float | None) -> list[Sequence]:
        """Returns the sequences whose drafts are complete."""
        assert self.model is not None
        work, drafted = self.model.finish_step(result)
        if seconds:
            self._model_costs.record(work, seconds)
        for sequence in drafted:
            self._propose_to_grammar(sequence)
        return drafted

    def forget(self, sequence: Sequence) -> None:
        if self._drafters.pop(sequence, None) and self._limits.remembers_answers:
            self._earlier.add(sequence)
        if self.model:
            self.model.forget(sequence)

    def flush(self) -> None:
        self._earlier.clear()
        if self.model:
            self.model.pool.flush()

    # Drafts

    def _drafters_of(self, sequence: Sequence) -> _SequenceDrafters:
        if sequence not in self._drafters:
            acceptance = Acceptance(self._model_acceptance, _SEQUENCE_MEMORY, _MODEL_PRIOR_TRIALS)
            self._drafters[sequence] = _SequenceDrafters(NgramDrafter(sequence, self._earlier), acceptance)
        return self._drafters[sequence]

    def _room(self, sequence: Sequence) -> int:
        return max(min(self._limits.max_drafts, sequence.final_length - len(sequence.tokens) - 1), 0)

    def _own_drafts(self, sequence: Sequence) -> Drafts:
        drafters = self._drafters_of(sequence)
        if self.model and (tokens := self.model.drafts_of(sequence)):
            tokens = list(takewhile(lambda token: token < self._limits.vocab_size, tokens))
            return Drafts(tokens, _chances(drafters.model_acceptance.rate, len(tokens))).first(self._room(sequence))
        if self._least_chance >= 1:
            return NO_DRAFTS
        return drafters.ngram.propose(self._room(sequence), self._least_chance)

    def _propose_to_grammar(self, sequence: Sequence) -> None:
        if (constraint := sequence.request.constraint) and self._least_chance < 1:
            constraint.propose(self._own_drafts(sequence).tokens, self._room(sequence))

    def _proposals(self, load: StepLoad) -> dict[Sequence, Drafts]:
        """Under a grammar, only drafts that have masks can be checked. Those that it forces are certain."""
        seconds, shortest = self._costs.hoped_seconds, min((len(each.tokens) for each in load.decoding), default=0)
        plain_s = seconds(load.work)
        row_share = min((seconds(load.work.with_drafts(more, shortest)) / plain_s - 1) / more for more in (1, 3, 7))
        self._least_chance = max(row_share * load.work.rows, _LEAST_CHANCE)
        if load.work.rows == load.work.sample_rows and self._costs.needs_timing(load.work):
            self._least_chance = 1  # or one slow plain step would make drafts seem to pay for as long as they are used
        proposals = {}
        for sequence in load.decoding:
            drafts = self._own_drafts(sequence)
            if constraint := sequence.request.constraint:
                own, drafts, chance = drafts, Drafts([], []), 1.0
                for index, (token, _, is_forced) in enumerate(constraint.lookahead()):
                    if not is_forced:
                        earlier = own.chances[index - 1] if 0 < index < len(own.chances) else 1
                        chance *= own.chances[index] / earlier if index < len(own.chances) and earlier else 0
                    drafts.tokens.append(token)
                    drafts.chances.append(chance)
            proposals[sequence] = drafts
        return proposals

    def _best_counts(
        self, proposals: dict[Sequence, Drafts], load: StepLoad, other_s: float = 0
    ) -> tuple[dict[Sequence, int], float]:
        """How many of each sequence's drafts give the most tokens a second, and that rate."""
        ranked = [(chance, sequence) for sequence, drafts in proposals.items() for chance in drafts.chances]
        ranked.sort(key=lambda each: -each[0])
        work = load.work
        tokens, step_s = float(work.rows), self._costs.hoped_seconds(work)
        best_rate, best_count = _LEAST_GAIN * tokens / (step_s + other_s), 0
        for count, (chance, sequence) in enumerate(ranked[: max(self._limits.max_rows - work.rows, 0)], 1):
            work = work.with_drafts(1, len(sequence.tokens))
            tokens, step_s = tokens + chance, max(step_s, self._costs.hoped_seconds(work))
            if step_s + other_s > load.limit_s:
                break
            if (rate := tokens / (step_s + other_s)) > best_rate:
                best_rate, best_count = rate, count
        counts: dict[Sequence, int] = {}
        for _, sequence in ranked[:best_count]:
            counts[sequence] = counts.get(sequence, 0) + 1
        return counts, best_rate

    # The draft model

    def _model_s(self, work: StepWork) -> float:
        if self._model_costs.is_measured and self._costs.is_measured:
            return self._model_costs.hoped_seconds(work)
        return self._limits.model_share * self._costs.hoped_seconds(work)

    def _best_round(self, proposals: dict[Sequence, Drafts], load: StepLoad, rate_without: float) -> _Round:
        """The model drafts for the sequences whose n-grams it is expected to beat."""
        best, best_rate = _Round([], 0), rate_without
        if self.model is None or self._least_chance >= 1:
            return best
        missing = {each: self.model.missing_tokens(each) for each in load.decoding if self._room(each)}
        near = {each: count for each, count in missing.items() if count and count <= _NEAR_TOKENS}
        for depth in range(1, min(self._limits.max_model_drafts, self._limits.max_drafts) + 1):
            expected = {
                each: Drafts([], _chances(self._drafters_of(each).model_acceptance.rate, min(depth, self._room(each))))
                for each in near
            }
            expected = {each: own for each, own in expected.items() if sum(own.chances) > sum(proposals[each].chances)}
            if expected:
                round_s = self._model_s(_decode_work(expected)) * depth
                if (rate := self._best_counts(proposals | expected, load, round_s)[1]) > best_rate:
                    best, best_rate = _Round(list(expected), depth), rate
        return best

    def _lagging(self, running: list[Sequence], waiting: int) -> list[Sequence]:
        """The sequences for which the draft model should compute many tokens, since their answers will repay that."""
        if self.model is None:
            return []
        missing = {each: self.model.missing_tokens(each) for each in running if not each.first_token_only}
        far = {each: count for each, count in missing.items() if count and count > _NEAR_TOKENS}
        if not far:
            return []
        batch, mean_tokens = len(missing) + waiting, _decode_work(missing).context_tokens // len(missing)
        seconds, rate = self._costs.hoped_seconds, self._model_acceptance.rate
        work = StepWork.decoding(batch, batch * mean_tokens)
        token_s = min(
            (seconds(work.with_drafts(batch * depth, mean_tokens)) + depth * self._model_s(work))
            / (1 + sum(_chances(rate, depth)))
            for depth in range(1, self._limits.max_model_drafts + 1)
        )
        saving_s = (seconds(work) - token_s * _LEAST_GAIN) / batch

        def repays(sequence: Sequence, count: int) -> bool:
            assert self.model is not None
            known, rows = len(sequence.tokens), min(count, self.model.max_rows)
            cost_s = self._model_s(StepWork().with_chunk(known - (count + rows) // 2, rows)) * count / rows
            expected_tokens = max(_EXPECTED_ANSWER_TOKENS, known - len(sequence.request.prompt))
            return cost_s < saving_s * min(sequence.final_length - known, expected_tokens)

        return [sequence for sequence, count in far.items() if repays(sequence, count)]


def _decode_work(sequences: Collection[Sequence]) -> StepWork:
    return StepWork.decoding(len(sequences), sum(len(each.tokens) for each in sequences))


def _chances(rate: float, count: int) -> list[float]:
    return [rate**depth for depth in range(1, count + 1)]
