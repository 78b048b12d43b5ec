"""Where an answer of the target ends."""

from typing import Any

from dflash_train.data.chat.templating import ChatFormat


def stop_tokens(model: Any, tokenizer: Any, chat: ChatFormat | None) -> set[int]:
    """Every id that ends an answer. Models name them in different places, and some not in all.

    In place of the `model`, its generation config will do.
    """
    listed = getattr(model, "generation_config", model).eos_token_id
    ids = listed if isinstance(listed, list) else [listed]
    ids = [*ids, getattr(tokenizer, "eos_token_id", None), chat.end_of_turn if chat else None]
    return {token for token in ids if token is not None}


def context_length(config: Any) -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 30)
