"""Tiny tokenizers, chat templates and targets for the data and decoding tests."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from dflash_train.data.cache import prepare
from dflash_train.drafter.model import initial_weights

VOCAB_SIZE = 272

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# As Qwen's do, it shows reasoning only in the last answer, and opens or closes the block in the prompt.
THINKING = """
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}
    {%- if m.role == 'assistant' and loop.last %}
        {%- set inline = parts[0].replace('<think>', '') if parts | length > 1 else '' %}
        {{- '<think>' + m.get('reasoning_content', inline) + '</think>' }}
    {%- endif %}
    {{- parts[-1] + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n<think>' + ('</think>' if enable_thinking is false else '') }}
{%- endif %}"""

_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # With the usual 0.02, greedy output soon repeats one token.
    "eos_token_id": None,
    "bos_token_id": None,
}
FAMILIES = {
    "llama": {"model_type": "llama"},
    "qwen3": {"model_type": "qwen3"},
    "qwen3-sliding": {
        "model_type": "qwen3",
        "use_sliding_window": True,
        "sliding_window": 12,
        "max_window_layers": 2,
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def make_tokenizer(template=CHATML):
    """One token a byte, and one for " A", which can straddle the start of an answer."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠA"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ġ", "A")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", "</s>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)


def make_target(family):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**_SIZES, **FAMILIES[family]))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-3.0)  # A long memory, so that a wrong recurrent state shows.
    return model.eval().requires_grad_(False)


def save_target(folder, family="llama"):
    """Qwen3.5 is saved as it is published: beside a vision tower, with a nested text_config."""
    model = make_target(family)
    if family == "qwen3.5":
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 64}
        config = AutoConfig.for_model("qwen3_5", text_config=model.config.to_dict(), vision_config=vision)
        text, model = model, AutoModelForImageTextToText.from_config(config)
        model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def greedy(model, prompt, count):
    """The oracle: no cache, one whole pass for every token."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def chat(*texts):
    """A record in which the user and the assistant take turns."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(texts)]}


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(path, content):
    """Writes bytes, text, or records as JSON Lines."""
    content = jsonl(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def first_questions(path):
    return [json.loads(line)["messages"][0]["content"] for line in path.read_bytes().splitlines()]


def load(folder, content, tokenizer=None, **settings):
    settings = {"max_length": 256, "vocab_size": VOCAB_SIZE, "cache_dir": folder / "cache", **settings}
    return prepare(write(folder / "data", content), tokenizer or make_tokenizer(), **settings)


def random_weights(config):
    """No tensor is as it starts, since the first values of DFlash 2's would hide any mistake in it."""
    generator = torch.Generator().manual_seed(1)
    return {
        name: weight + 0.15 * torch.randn(weight.shape, generator=generator)
        for name, weight in initial_weights(config, seed=0).items()
    }
