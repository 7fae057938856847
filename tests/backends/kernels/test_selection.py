import pytest
import torch

from baton.backends.torch.kernels.selection import RadixSelection
from baton.backends.torch.sampler import SortingSelection
from tests.backends.kernels.comparing import DEVICE, random

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def column(*values):
    return torch.tensor(values, dtype=torch.float64, device=DEVICE.torch)[:, None]


@pytest.fixture
def logits():
    """Plain, with ties and zeros of both signs, negative, and mostly masked. A row takes two programs."""
    torch.manual_seed(0)
    logits = 3 * random(4, 4200)
    logits[1], logits[2], logits[3, 5:] = logits[1].round(), logits[2] - 50, -torch.inf
    return logits


def test_top_k(logits):
    arguments = logits, column(1, 2100, 4200, 6)
    assert torch.equal(RadixSelection().by_count(*arguments), SortingSelection().by_count(*arguments))


def test_top_p(logits):
    arguments = logits, logits.amax(dim=1, keepdim=True), column(1, 0.5, 2, 1).float(), column(0.9, 0.95, 0, 0.99)
    assert torch.equal(RadixSelection().by_weight(*arguments), SortingSelection().by_weight(*arguments))
