"""The best engine that a loaded target allows."""

from collections.abc import Callable
from typing import Any

from dflash_train.devices.memory import is_out_of_memory
from dflash_train.inference.batches import DEFAULT_BATCH_SIZE, BatchEngine
from dflash_train.inference.continuous import ContinuousEngine
from dflash_train.inference.differences import require_finite
from dflash_train.inference.line import Engine
from dflash_train.inference.replay import NotStatic
from dflash_train.regenerate.answers import Prompter

GPU_BATCH_SIZE = 2048
_USUAL_PROMPT = 512  # Tokens of cache for each sequence, beside its answer. Longer ones mean fewer at once.
_LONGEST_SEQUENCE = 1 << 18  # For a target that states no limit.
# Natural text, on which rounding moves the logits least, and long enough to fill more than a page.
_TRIAL_TEXT = (
    "The ferry leaves the harbour at nine each morning, calls at three islands, and is back before dark. In "
    "winter it sails only twice a week, and not at all when the wind is from the north. The crew carry the "
    "post, the milk and the newspapers, and bring back wool, fish and anyone who needs to see a doctor. The "
    "first of the three islands is the"
)


def local_engine(
    model: Any, prompter: Prompter, batch_size: int | None, tell: Callable[[str], None]
) -> Engine:
    """A continuous engine if one can be built and gives the right tokens, and else one of plain batches."""
    capacity = batch_size or (GPU_BATCH_SIZE if model.device.type == "cuda" else DEFAULT_BATCH_SIZE)
    longest = min(prompter.context, _LONGEST_SEQUENCE)
    tokens = max(longest, capacity * min(longest, prompter.max_new_tokens + _USUAL_PROMPT))
    trial = prompter.chat.ids(_TRIAL_TEXT)[: longest // 2]
    require_finite(model, trial)
    try:
        engine = ContinuousEngine(model, capacity, longest, tokens)
        engine.check(trial)
    except Exception as error:  # The target's own code runs in a way that its authors may not have meant.
        if is_out_of_memory(error):
            raise
        cause = str(error) if isinstance(error, NotStatic) else repr(error)[:300]
        tell(
            f"Generating in plain batches, which is slower, as the target cannot use a paged cache: {cause}."
        )
        return BatchEngine(model, batch_size or DEFAULT_BATCH_SIZE)
    return engine
