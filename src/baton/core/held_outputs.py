"""Structured output: holds back each token until its grammar has consumed it.

Grammars run in another process. Only once one has caught up is it known whether the token ended the sequence, and
which tokens may follow.
"""

from msgspec.structs import replace

from baton.core.request import Output
from baton.core.sequence import Sequence


class HeldOutputs:
    def __init__(self) -> None:
        self._outputs: dict[Sequence, Output] = {}
        self._from_last_step: list[Sequence] = []

    @property
    def awaits_masks(self) -> bool:
        """Whether a step planned now would leave out a sequence of the last step, because its token mask is late."""
        return any(each.lease is not None and each.awaits_grammar() for each in self._from_last_step)

    def on_step_finished(self) -> None:
        """Call this before holding the step's outputs."""
        self._from_last_step.clear()

    def hold(self, sequence: Sequence, output: Output) -> None:
        self._from_last_step.append(sequence)
        self.put_back(sequence, output)

    def on_drafted(self, sequence: Sequence) -> None:
        """Its grammar may be at work on masks for its drafts."""
        self._from_last_step.append(sequence)

    def put_back(self, sequence: Sequence, output: Output) -> None:
        """Hold an output that `pop` returned, and start the grammar's work on it."""
        assert sequence.request.constraint is not None
        self._outputs[sequence] = output
        sequence.request.constraint.poll()

    def pop(self, sequence: Sequence) -> Output | None:
        return self._outputs.pop(sequence, None)

    def take_ready(self) -> list[tuple[Sequence, Output]]:
        """The outputs whose grammars have caught up. One that completes its grammar finishes its sequence."""
        ready = []
        for sequence in [each for each in self._outputs if not each.awaits_grammar()]:
            output, constraint = self._outputs.pop(sequence), sequence.request.constraint
            if constraint and constraint.is_complete:
                output = replace(output, finish="stop")
            ready.append((sequence, output))
        return ready
