"""Which targets a server is known to run with a drafter."""

from typing import Any

# By the text config's model_type. In vLLM the class has SupportsEagle3; in SGLang,
# set_dflash_layers_to_capture.
_IN_BOTH = """
    deepseek_v2 deepseek_v3 deepseek_v32 exaone gemma4_text glm_moe_dsa gpt_oss internlm3 laguna llama
    llama4_text mellum mimo_v2_flash ministral3 mistral nemotron_h phi3 qwen3 qwen3_5_moe_text qwen3_5_text
    qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_vl_text sarvam_mla
"""
_IN_VLLM = """
    afmoe apertus arcee cohere2_moe cwm ernie4_5 flex_olmo gemma glm gpt_bigcode gpt_neox gptj granite
    granitemoe granitemoeshared hunyuan_v1_dense hunyuan_v1_moe kimi_linear minicpm3 minimax_m2 olmo olmo2
    olmo3 olmoe phi qwen2 qwen2_5_vl_text qwen2_moe seed_oss smollm3 stablelm starcoder2
"""
_IN_SGLANG = "glm4_moe_lite lfm2 lfm2_moe"
_WITH_TAPS = {"vLLM 0.35": (_IN_BOTH + _IN_VLLM).split(), "SGLang 1.0": (_IN_BOTH + _IN_SGLANG).split()}


def serving_warning(text_config: Any) -> str | None:
    family = text_config.model_type
    if servers := [server for server, families in _WITH_TAPS.items() if family not in families]:
        return (
            f"Warning: the {family} model of {' and of '.join(servers)} is not known to give a drafter its "
            "hidden states, so this drafter may fail at start-up there. `dflash-train eval` can use it."
        )
    return None
