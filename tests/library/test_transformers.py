import pkgutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch

import torch_threadsafe
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Backend, compile_held_in_backend

from .support import (
    as_on_stock,
    beside,
    cured_by,
    each_cured_by,
    isolated,
    needs_transformers,
    overlap,
    watching_the_real_default,
)

pytestmark = needs_transformers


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


@cured_by("transformers_loading.dtype", "a serving thread")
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


@cured_by("transformers_loading.no_tying", "untied")
def test_overlapping_loads():
    gates = Gate(), Gate()
    waiting = list(gates)
    _, load = saved_model(lambda: waiting and waiting.pop(0)())
    models = race(lambda: load(torch.float16), gates[0], lambda: load(torch.float32), gates[1])
    assert torch.get_default_dtype() is torch.float32, "the default dtype stayed changed"
    for model, dtype in zip(
        (*models, load(torch.float32)), (torch.float16, torch.float32, torch.float32), strict=True
    ):
        assert model.lm_head.weight is model.model.embed_tokens.weight, "untied"
        assert {parameter.dtype for parameter in model.parameters()} == {dtype}


ARCHITECTURES = "llama gpt2 bert t5 whisper vit gptj wav2vec2 mamba swin distilbert marian".split()  # noqa: SIM905


@isolated(installed=False)
def test_models_are_built_as_on_stock_without_ever_showing_their_dtype_to_others():
    from transformers import AutoConfig, AutoModel

    def build(name):
        sizes = {"num_hidden_layers": 1, "vocab_size": 64, "pad_token_id": 0, "decoder_start_token_id": 0}
        sizes |= {"depths": [1] * 4} if name == "swin" else {"hidden_size": 96, "num_attention_heads": 12}
        torch.manual_seed(0)
        model = AutoModel.from_config(AutoConfig.for_model(name, **sizes), dtype=torch.bfloat16)
        return [*model.parameters(), *model.buffers()]

    stock = list(map(build, ARCHITECTURES))
    torch_threadsafe.install()
    with watching_the_real_default() as shown:
        patched = [Worker(lambda name=name: build(name)).result() for name in ARCHITECTURES]
    torch.testing.assert_close(patched, stock, atol=0, rtol=0)
    assert not shown


def constant_(tensor):
    """By way of a module that has imported it."""
    return torch.nn.modules.activation.constant_(tensor, 1)


def initialised():
    return constant_(torch.zeros(1)) is not None


def initialised_again():
    tensor = torch.zeros(1)
    tensor._is_hf_initialized = True
    return bool(constant_(tensor))


def linspace_follows_the_default_device():
    with torch.device("meta"):
        return torch.linspace(0, 1, 2).is_meta


BLOCKS = {
    "transformers_loading.no_init": ("initialization:no_init_weights", initialised),
    "transformers_loading.guarded_init": ("initialization:guard_torch_init_functions", initialised_again),
    "transformers_loading.linspace": (
        "initialization:meta_device_safe_creation_ops",
        linspace_follows_the_default_device,
    ),
    "transformers_loading.flags": (
        "modeling_utils:set_quantized_state",
        lambda: not pkgutil.resolve_name("transformers.modeling_utils:_is_quantized"),
    ),
}


@each_cured_by(BLOCKS, "another thread")
def test_block_of_a_load_covers_its_own_work(step):
    name, as_usual = BLOCKS[step]
    context = pkgutil.resolve_name(f"transformers.{name}")
    assert as_usual()
    with context():
        assert not as_usual() and not Worker(as_usual).result()
    assert beside(context, as_usual), "it reached another thread"
    overlap(context)
    assert as_usual()


@isolated()
def test_load_and_compile_do_not_wait_for_or_disturb_each_other():
    def function(x):
        return x + torch.linspace(0, 1, 3, dtype=torch.get_default_dtype()) + torch.ones(3)

    gate, x, backend = Gate(), torch.ones(3), Backend()
    _, load = saved_model(lambda: None)
    assert race(compile_held_in_backend(gate), gate, lambda: load(torch.bfloat16))[1].dtype is torch.bfloat16

    gate, warm = Gate(), torch.compile(function, backend=backend, fullgraph=True)
    cold = torch.compile(lambda x: function(x) * 2, backend=backend, fullgraph=True)
    warm(x)
    _, load = saved_model(gate)
    _, during = race(lambda: load(torch.bfloat16), gate, lambda: [warm(x), cold(x)])
    torch.testing.assert_close([during, [warm(x), cold(x)]], [[function(x), function(x) * 2]] * 2)
    assert backend.compiles == 2


@as_on_stock
def test_constructor_that_hands_work_to_a_pool():
    from transformers import AutoModel

    def build_tower():
        towers.append(pool.submit(AutoModel.from_config, source.config).result(60))
        towers.append(pool.submit(torch.nn.Linear, 2, 2).result(60))
        towers.append(Worker(lambda: torch.nn.Linear(2, 2)).result())

    towers = []
    source, load = saved_model(build_tower)
    with ThreadPoolExecutor(1) as pool:
        Worker(lambda: load(torch.bfloat16)).result()
        assert [tower.weight.dtype for tower in towers[1:]] == [torch.bfloat16] * 2
        assert pool.submit(torch.nn.Linear, 2, 2).result(60).weight.dtype is torch.float32
        assert not pool.submit(torch.overrides.has_torch_function, [torch.ones(1)]).result(60)


@as_on_stock
def test_loading_thread_sees_the_dtype_as_if_it_were_the_real_default():
    import numpy
    from transformers.modeling_utils import local_torch_dtype

    def build(dtype):
        torch.manual_seed(0)
        with local_torch_dtype(dtype):
            whole = torch.arange(1, 999, 7)
            made = [
                *(torch.randn(20), torch.ones(2), torch.full((2,), 0.1), torch.tensor([0.1])),
                *(torch.arange(0.0, 2, 0.1), torch.normal(0, 1, (3,)), torch.hann_window(5)),
                *(torch.Tensor(2).zero_(), torch.nn.Linear(2, 2).weight, torch.FloatTensor([1])),
                *(whole, whole / 3, whole * 0.1, 0.1 * whole, 3 / whole, whole.sqrt(), 1.01**whole),
                *(whole / (whole + 1), torch.where(whole > 9, 0.1, 0.2), whole.float(), whole.float() * 2),
                *(torch.ones(2, dtype=torch.float32), torch.ones(2, dtype=torch.get_default_dtype())),
                *(torch.tensor(numpy.ones(2, "float32")), torch.zeros_like(whole)),
            ]
            torch.set_default_dtype(torch.float16)  # as some constructors do, by hand
            made.append(torch.ones(1))
            torch.set_default_dtype(dtype)
        return [*made, torch.ones(1)]

    for dtype in (torch.bfloat16, torch.float64):
        torch.testing.assert_close(Worker(lambda: build(dtype)).result(), build(dtype), atol=0, rtol=0)  # noqa: B023
