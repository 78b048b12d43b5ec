import tempfile

import torch

from torch_threadsafe._check.harness import Gate, Worker, race

from .support import cured_by, isolated


def saved_model(hook):
    from transformers import LlamaConfig, LlamaForCausalLM

    class Model(LlamaForCausalLM):
        def __init__(self, config):
            hook()
            super().__init__(config)

    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config.tie_word_embeddings, folder = True, tempfile.TemporaryDirectory()
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder.name)
    return model, lambda dtype: Model.from_pretrained(folder.name, dtype=dtype)


@cured_by("transformers_loading", "a serving thread")
def test_load_changes_nothing_for_a_serving_thread():
    def serve():
        return torch.tensor([0.5]).dtype, torch.get_default_dtype(), torch.Tensor(1).dtype

    gate = Gate()
    source, load = saved_model(gate)
    model, seen = race(lambda: load(torch.bfloat16), gate, serve)
    assert set(seen) == {torch.float32}, f"a serving thread saw {seen}"
    want = {name: tensor.bfloat16() for name, tensor in source.state_dict().items()}
    torch.testing.assert_close(model.state_dict(), want, atol=0, rtol=0)
    assert model.model.rotary_emb.inv_freq.dtype is torch.float32


@cured_by("transformers_loading", "untied|default dtype")
def test_overlapping_loads():
    gates = Gate(), Gate()
    waiting = list(gates)
    _, load = saved_model(lambda: waiting and waiting.pop(0)())
    models = race(lambda: load(torch.float16), gates[0], lambda: load(torch.float32), gates[1], may_wait=True)
    assert torch.get_default_dtype() is torch.float32, "the default dtype stayed changed"
    for model, dtype in zip(
        (*models, load(torch.float32)), (torch.float16, torch.float32, torch.float32), strict=True
    ):
        assert model.lm_head.weight is model.model.embed_tokens.weight, "untied"
        assert {parameter.dtype for parameter in model.parameters()} == {dtype}


@isolated()
def test_loading_thread_sees_the_dtype_as_if_it_were_the_real_default():
    import numpy
    from transformers.modeling_utils import local_torch_dtype

    def build():
        torch.manual_seed(0)
        with local_torch_dtype(torch.bfloat16):
            whole = torch.arange(4)
            return [
                *(
                    torch.randn(20),
                    torch.ones(2),
                    torch.full((2,), 0.5),
                    torch.tensor([0.5]),
                    torch.arange(0.0, 2),
                ),
                *(
                    torch.Tensor(2).zero_(),
                    torch.nn.Linear(2, 2).weight,
                    torch.ones(2, dtype=torch.get_default_dtype()),
                ),
                *(whole, whole / 2, whole.float(), whole.float() * 2, torch.ones(2, dtype=torch.float32)),
                *(torch.tensor(numpy.ones(2, "float32")), torch.zeros_like(whole), torch.FloatTensor([1])),
            ]

    torch.testing.assert_close(Worker(build).result(), build(), atol=0, rtol=0)
