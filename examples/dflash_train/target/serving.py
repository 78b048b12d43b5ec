"""Targets that can be trained against, but whose hidden states a server does not hand to a drafter."""

from typing import Any

_VLLM, _SGLANG = "vLLM 0.35", "SGLang 1.0"
# By the text config's model_type. vLLM's class lacks SupportsEagle3; SGLang's, set_dflash_layers_to_capture.
_WITHOUT_TAPS = {
    **dict.fromkeys(("gpt2", "gemma2", "gemma3_text", "mixtral", "opt"), (_VLLM, _SGLANG)),
    "qwen2": (_SGLANG,),
}


def serving_warning(text_config: Any) -> str | None:
    if servers := _WITHOUT_TAPS.get(text_config.model_type):
        return (
            f"Warning: the {text_config.model_type} model of {' and of '.join(servers)} gives a drafter no "
            "hidden states, so this drafter would fail at start-up there. `dflash-train eval` can use it."
        )
    return None
