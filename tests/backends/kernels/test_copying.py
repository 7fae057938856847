import numpy as np
import pytest
import torch

from baton.backends.torch.kernels.copying import copy_pieces
from tests.backends.kernels.comparing import DEVICE


@pytest.mark.parametrize("size_bytes", [6, 20, 16_400])
def test_pieces_go_from_pinned_memory_to_their_places(size_bytes):
    source = DEVICE.pinned(40 * size_bytes, torch.uint8).view(40, -1).random_(1, 256)
    pool, places = torch.zeros(81, size_bytes, dtype=torch.uint8, device=DEVICE.torch), range(79, 0, -2)
    addresses = np.array([(row.data_ptr(), pool[place].data_ptr()) for row, place in zip(source, places, strict=True)])
    copy_pieces(addresses, size_bytes, DEVICE)
    assert torch.equal(pool[1::2].cpu().flip(0), source) and not pool[::2].any()
