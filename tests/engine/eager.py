"""Baton with drafts that seem nearly free. A tiny model is as quick as its draft model, which would never be run."""

import sys

from baton.cli import main
from baton.core.speculation.costs import StepCosts
from baton.core.speculation.speculator import Speculator

COMMAND = (sys.executable, __file__)


def make_drafts_free(set_attribute=setattr):
    set_attribute(StepCosts, "seconds", lambda costs, rows: 1 + rows / 10**4)
    set_attribute(Speculator, "_model_s", lambda speculator, rows: rows / 10**5)


if __name__ == "__main__":
    make_drafts_free()
    main()
