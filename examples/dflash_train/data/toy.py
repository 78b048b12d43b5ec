"""Built-in data for targets with random weights: no files, no tokenizer, and quick to learn."""

import hashlib
import zlib

import numpy as np

from dflash_train.data.dataset import TokenDataset, count_candidates, pack
from dflash_train.data.report import Report

_FIRST_TOKEN = 3  # Lower ids are usually padding, start and end of text.
_ALPHABET = 24


def synthetic(
    vocab_size: int, count: int, seed: int = 0, *, min_length: int = 24, max_length: int = 96
) -> TokenDataset:
    """Samples of uneven length: a random prompt, then an answer that counts through a short cycle of ids.

    The cycle does not depend on the seed, so data from one seed is held-out data for another. The last id
    of the vocabulary is left free for the mask token.
    """
    min_length = min(min_length, max_length)
    alphabet = min(_ALPHABET, vocab_size - 1 - _FIRST_TOKEN)
    if alphabet < 2 or min_length < 4 or count < 1:
        raise ValueError(
            "synthetic data needs vocab_size >= 6, lengths >= 4 and count >= 1, "
            f"got {vocab_size}, {min_length} and {count}"
        )
    generator = np.random.default_rng(seed)
    lengths = generator.integers(min_length, max_length, count, endpoint=True)
    rows, masks = [], []
    for length in lengths:
        positions = np.arange(length)
        mask = positions >= generator.integers(1, max(1, length // 4), endpoint=True)
        answer = _FIRST_TOKEN + (positions + generator.integers(alphabet)) % alphabet
        prompt = generator.integers(_FIRST_TOKEN, vocab_size - 1, length)
        rows.append(pack(np.where(mask, answer, prompt), mask))
        masks.append(mask)
    tokens = np.concatenate(rows)
    trained = sum(int(mask.sum()) for mask in masks)
    return TokenDataset(
        rows.__getitem__,
        lengths=lengths,
        checksums=np.array([zlib.crc32(row.tobytes()) for row in rows]),
        candidates=np.array([count_candidates(mask) for mask in masks]),
        report=Report(records=count, samples=count, tokens=len(tokens), trained_tokens=trained),
        fingerprint=hashlib.sha256(tokens.tobytes() + lengths.tobytes()).hexdigest(),
    )
