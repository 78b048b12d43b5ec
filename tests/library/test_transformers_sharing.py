"""One transformers model or tokenizer, called by several threads."""

import copy

import torch

from torch_threadsafe import replica
from torch_threadsafe._check.harness import Gate, race

from .support import cured_by, isolated, needs_transformers

pytestmark = needs_transformers


@cured_by("transformers_sharing.tokenizer", "another call's length")
def test_shared_tokenizer():
    import tokenizers
    import transformers

    class Slow(transformers.PreTrainedTokenizerFast):
        def set_truncation_and_padding(self, **options):
            super().set_truncation_and_padding(**options)
            gate()

    def length(limit):
        return len(tokenizer("word " * 20, truncation=True, max_length=limit)["input_ids"])

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    gate, tokenizer = Gate(), Slow(tokenizer_object=backend)
    lengths = race(lambda: length(4), gate, lambda: length(8), may_wait=True)
    assert lengths == (4, 8), "got another call's length"
    gate, tokenizer = Gate(), copy.deepcopy(tokenizer)
    assert race(lambda: length(4), gate, lambda: length(4)) == (4, 4)  # equal settings do not wait


def tiny_config(**options):
    from transformers import LlamaConfig

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaConfig(**sizes, num_hidden_layers=1, max_position_embeddings=4, use_cache=False, **options)


@cured_by("transformers_sharing.rotary_frequencies", "another prompt's frequencies")
def test_shared_rotary_embedding():
    from transformers.modeling_rope_utils import dynamic_rope_update
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    class DefinedLater(LlamaRotaryEmbedding):
        @dynamic_rope_update
        def forward(self, x, position_ids):
            return (position_ids.float()[..., None] * self.inv_freq,)

    class Pausing(torch.overrides.TorchFunctionMode):
        """Stops between storing the frequencies and using them."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.float and args[0].shape[0] == 1:
                gate()
            return func(*args, **kwargs or {})

    def rotate(length):
        with Pausing():
            return embedding(torch.ones(1), torch.arange(length)[None])[0]

    config = tiny_config(rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4})
    for cls in (DefinedLater, LlamaRotaryEmbedding):
        gate, embedding = Gate(), cls(config)
        alone = rotate(16), rotate(2)
        got = race(lambda: rotate(16), gate, lambda: rotate(2), may_wait=True)
        assert all(map(torch.equal, got, alone)), "got another prompt's frequencies"


@isolated()
def test_a_compiled_longrope_embedding_leaves_the_shared_frequencies_alone():
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    def watching(graph, _):
        return lambda *inputs: (graph(*inputs), seen.append(embedding.inv_freq.clone()))[0]

    factors = {"short_factor": [1.0] * 2, "long_factor": [4.0] * 2, "original_max_position_embeddings": 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}
    embedding, seen = LlamaRotaryEmbedding(tiny_config(rope_parameters=rope, head_dim=4)), []
    long, short = ((torch.ones(1), torch.arange(length)[None]) for length in (8, 2))
    alone, _ = embedding(*long), embedding(*short)
    shared = embedding.inv_freq.clone()
    torch.testing.assert_close(torch.compile(lambda: embedding(*long), backend=watching)(), alone)
    # Older releases break the graph, and then run under the embedding's lock.
    assert len(seen) > 1 or torch.equal(seen[0], shared), "another prompt could get these frequencies"


@isolated()
def test_hidden_states_of_a_model_with_graph_breaks():
    """transformers uses its one global collector only within one graph, where no thread can reach it."""
    from transformers import LlamaModel

    def states(model, token):
        with torch.no_grad():
            return model(torch.tensor([[token]]), output_hidden_states=True).hidden_states

    gate, model = Gate(), LlamaModel(tiny_config()).eval()
    pause = torch.compiler.disable(lambda: gate())
    model.norm.register_forward_pre_hook(lambda *_: pause())
    alone, compiled = (states(model, 1), states(model, 2)), torch.compile(model, backend="eager")
    states(compiled, 1)
    got = race(lambda: states(compiled, 1), gate, lambda: states(compiled, 2))
    assert [len(each) for each in got] == [2, 2], "lost hidden states"
    torch.testing.assert_close(got, alone)


@cured_by("transformers_sharing.state_of_a_call", "Error")
def test_models_that_keep_a_calls_state():
    import transformers

    def write(length, **options):
        tokens = torch.arange(1, 1 + length)[None]
        options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(tokens, **options).logits

    def check(first, second, place, **options):
        alone, gate = (first(), second()), Gate()
        with place.register_forward_hook(lambda *_: gate()):
            torch.testing.assert_close(race(first, gate, second, **options), alone)

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 3, "eos_token_id": None}
    model = transformers.RecurrentGemmaForCausalLM(transformers.RecurrentGemmaConfig(**sizes)).eval()
    check(lambda: write(3), lambda: write(5), model.lm_head, may_wait=True)

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
    check(lambda: write(3), lambda: write(5), model.lm_head)  # These share no state, and must not wait.
    check(lambda: write(3, assistant_early_exit=1), lambda: write(5), model.lm_head, may_wait=True)

    def speak(token):
        others = [each for each in range(8) if each != token]
        return model.generate(torch.tensor([[1, 2]]), max_new_tokens=2, depth_decoder_suppress_tokens=others)

    sizes_of_csm = sizes | {"num_key_value_heads": 2, "num_codebooks": 2}
    codec = {"model_type": "mimi", "num_filters": 2, "num_hidden_layers": 0, "num_quantizers": 2}
    parts = {"codec_config": codec, "depth_decoder_config": sizes_of_csm | {"backbone_hidden_size": 8}}
    config = transformers.CsmConfig(**sizes_of_csm, **parts, text_vocab_size=8, pad_token_id=0)
    model = transformers.CsmForConditionalGeneration(config).eval()
    check(lambda: speak(3), lambda: speak(5), model.lm_head, may_wait=True)

    model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**sizes, rescale_every=1)).eval()
    alone, replicas = copy.deepcopy(model), [replica(model), replica(model)]
    for each in replicas:  # Its first call rescales its weights.
        torch.testing.assert_close(*(m(torch.tensor([[1, 2]])).logits for m in (each, alone)), atol=0, rtol=0)
