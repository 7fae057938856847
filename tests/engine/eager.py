"""Baton with drafts that seem nearly free. A tiny model is as quick as its draft model, which would never be run."""

import sys

from baton.cli import main
from baton.core.costs import StepCosts
from baton.core.speculation.drafts import NO_DRAFTS, Acceptance
from baton.core.speculation.ngram import NgramDrafter
from baton.core.speculation.speculator import Speculator

COMMAND = (sys.executable, __file__)


def make_drafts_free(set_attribute=setattr):
    set_attribute(StepCosts, "hoped_seconds", lambda costs, work: 1 + work.rows / 10**4)
    set_attribute(Speculator, "_model_s", lambda speculator, work: work.rows / 10**5)


def draft_only_with_the_model(set_attribute=setattr):
    """Always as many drafts as allowed, so that what is accepted depends on the drafts alone."""
    set_attribute(NgramDrafter, "propose", lambda *_: NO_DRAFTS)
    set_attribute(Acceptance, "rate", 0.9)


if __name__ == "__main__":
    make_drafts_free()
    if "--speculative-algorithm=NEXTN" in sys.argv:
        draft_only_with_the_model()
    main()
