"""A sample with other rare words, for ``train.renaming``.

Over several epochs a drafter learns which names and things go with which question, where it should learn to
copy them from the prompt. So a rare token of the prompt is replaced, wherever the sample has it, by one that
follows the same token elsewhere in the data. That keeps the text nearly grammatical, with any tokenizer.
"""

import numpy as np

from dflash_train.corpus import Subset
from dflash_train.drafter.rows import Flags, Ints

#: A token is common if this share of the samples has it.
_COMMON = 0.02
_SURVEYED = 8192


class Renaming:
    def __init__(self, samples: Subset, chance: float) -> None:
        stride = -(-len(samples) // _SURVEYED)
        surveyed = [samples[index].input_ids.numpy() for index in range(0, len(samples), stride)]
        tokens, counts = np.unique(np.concatenate([np.unique(ids) for ids in surveyed]), return_counts=True)
        self._chance, self._common = chance, tokens[counts >= _COMMON * len(surveyed)]
        before = np.concatenate([ids[:-1] for ids in surveyed])
        after = np.concatenate([ids[1:] for ids in surveyed])
        # Each pair of a token and a rare one that follows it, sorted.
        pairs = np.unique((before << 32 | after)[~np.isin(after, self._common)])
        self._before, self._after = np.divmod(pairs, 1 << 32)

    def __call__(self, input_ids: Ints, loss_mask: Flags, generator: np.random.Generator) -> Ints:
        tokens, first, places = np.unique(input_ids, return_index=True, return_inverse=True)
        start, stop = (
            np.searchsorted(self._before, input_ids[first - 1], side) for side in ("left", "right")
        )
        can_change = (first > 0) & ~loss_mask[first] & ~np.isin(tokens, self._common) & (start < stop)
        changed = can_change & (generator.random(len(tokens)) < self._chance)
        tokens[changed] = self._after[generator.integers(start[changed], stop[changed])]
        return tokens[places]
