"""What the tests for a GPU share. With BATON_REHEARSE_GPU=1 they run on the CPU, under Triton's interpreter."""

import os

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from tests.checkpoints import write_weights

IS_REHEARSAL = bool(os.environ.get("BATON_REHEARSE_GPU"))
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not (IS_REHEARSAL or torch.cuda.is_available()), reason="no GPU")]


def write_offline(family, folder, vocab_size):
    """A random model with a made-up tokenizer, since a machine with a GPU may not reach the hub."""
    write_weights(family, folder, vocab_size=vocab_size)
    Tokenizer(WordLevel({str(token): token for token in range(vocab_size)}, "0")).save(str(folder / "tokenizer.json"))
    return folder
