"""One PEFT model, diffusers pipeline or offloaded model, called by several threads.

They import their package in each test's process, which takes seconds, so each test tries much.
"""

import copy
import pickle
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_threadsafe
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race
from torch_threadsafe._check.races import Backend
from torch_threadsafe._finder.tracing import finding_races

from .support import cured_by, isolated, needs
from .test_no_harm import compare

X, TOKENS = torch.ones(1, 4), torch.tensor([[1, 2, 3]])
NOISY = torch.ones(1, 4, 4, 4), 1, torch.ones(1, 2, 4)  # latents, a timestep and a prompt
RACED = "Error"  # The races show as wrong values, and as many kinds of error.
gates = {}


def pause(*_):
    gates.get(threading.get_ident(), int)()


def overlapping(first, second, **options):
    """Both run as far as their first `pause`, and end in the order in which they began."""

    def held(job, gate):
        gates[threading.get_ident()] = gate
        try:
            return job()
        finally:
            del gates[threading.get_ident()]

    a, b = Gate(), Gate()
    return race(lambda: held(first, a), a, lambda: held(second, b), b, **options)


def each_gets_what_it_gets_alone(first, second, **options):
    alone = first(), second()
    torch.testing.assert_close(overlapping(first, second, **options), alone, atol=0, rtol=0)
    torch.testing.assert_close(overlapping(second, first, **options), alone[::-1], atol=0, rtol=0)
    torch.testing.assert_close((first(), second()), alone, atol=0, rtol=0)


def within(block, function):
    def job():
        with block():
            return function()

    return job


def tuned(config=None, **options):
    """Two layers with two adapters, and a pause between the layers."""
    import peft

    config = config or peft.LoraConfig
    options = options or {"target_modules": ["0", "2"], "init_lora_weights": False}
    base = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4))
    base[1].register_forward_hook(pause)
    model = peft.get_peft_model(base, config(**options), adapter_name="a")
    model.add_adapter("b", config(**options))
    for name, weight in model.named_parameters():
        if ".a" in name or ".b." in name:
            weight.data.normal_()
    return model.eval()


def prompted():
    import peft
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, eos_token_id=None)
    base = transformers.LlamaForCausalLM(config)
    base.model.norm.register_forward_hook(pause)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(base, prompt).eval()


@needs("peft")
@cured_by("peft_sharing.lora_names peft_sharing.road_names peft_sharing.glora_names", RACED)
def test_pefts_adapter_for_one_call():
    import peft

    layers = {"target_modules": ["0", "2"]}
    for model in (tuned(), tuned(peft.RoadConfig, **layers, group_size=2), tuned(peft.GloraConfig, **layers)):
        calls = [lambda model=model, names=names: model(X, adapter_names=names) for names in (["a"], ["b"])]
        each_gets_what_it_gets_alone(*calls)
        each_gets_what_it_gets_alone(calls[1], lambda model=model: model(X))
        assert not any(module._forward_pre_hooks for module in model.modules())


@needs("peft")
@cured_by(
    " ".join(
        f"peft_sharing.{n}" for n in ("disable_adapter", "gradients", "learnt_prompts", "scaling", "rescale")
    ),
    RACED,
)
def test_pefts_blocks():
    import peft
    from peft.helpers import rescale_adapter_scale

    def gradient():
        model.zero_grad()
        model(X).sum().backward()
        return model.base_model.model[2].lora_A.a.weight.grad

    def write(count):
        options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(input_ids=TOKENS, attention_mask=torch.ones(1, 3), **options).logits

    warnings.simplefilter("ignore")
    model = tuned(peft.LoraConfig, target_modules=["0", "2"], modules_to_save=["3"])
    plain = torch.no_grad()(lambda: model(X))
    with finding_races() as races:
        each_gets_what_it_gets_alone(within(model.disable_adapter, plain), plain)
    each_gets_what_it_gets_alone(within(lambda: rescale_adapter_scale(model, 0.5), plain), plain)
    each_gets_what_it_gets_alone(within(model.disable_adapter, plain), gradient)
    assert not races, races[0]

    model, alone = tuned(), []
    compiled = torch.compile(model, backend=(backend := Backend()), fullgraph=True)
    model.base_model.model[1]._forward_hooks.clear()
    for call in (plain, torch.no_grad()(lambda: compiled(X))):
        gate = Gate()
        alone.append(race(within(model.disable_adapter, lambda c=call, g=gate: g() or c()), gate, call))
    torch.testing.assert_close(*alone)
    assert backend.compiles == 2 and not torch.equal(*alone[0])

    model = prompted()
    for call in (lambda: model(TOKENS).logits, lambda: write(2)):
        each_gets_what_it_gets_alone(within(model.disable_adapter, call), call, may_wait=True)
    each_gets_what_it_gets_alone(lambda: write(1), lambda: write(3), may_wait=True)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(TOKENS).logits, model(TOKENS).logits)


class Pausing(nn.Linear):
    def forward(self, x):
        pause()
        return super().forward(x) if x.any() else 1 / 0


@needs("accelerate")
@cured_by("accelerate_sharing", RACED)
def test_offloaded_and_cast_layers():
    from accelerate import cpu_offload
    from accelerate.big_modeling import attach_layerwise_casting_hooks

    offloaded, cast = (nn.Sequential(Pausing(4, 4), nn.Linear(4, 4)).requires_grad_(False) for _ in range(2))
    cpu_offload(offloaded, torch.device("cpu"))
    attach_layerwise_casting_hooks(cast, torch.bfloat16, torch.float32)
    for model in (offloaded, cast):
        each_gets_what_it_gets_alone(lambda model=model: model(X), lambda model=model: model(2 * X))
        with pytest.raises(ZeroDivisionError):
            Worker(lambda model=model: model(0 * X)).result()
        model(X)
    assert offloaded[0].weight.is_meta and cast[0].weight.dtype is torch.bfloat16
    new = torch_threadsafe.replica(offloaded)
    assert new[0]._hf_hook.weights_map is offloaded[0]._hf_hook.weights_map
    each_gets_what_it_gets_alone(lambda: new(X), lambda: offloaded(X))


def unet(**options):
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    sizes = {"sample_size": 8, "block_out_channels": (4,), "layers_per_block": 1, "norm_num_groups": 2}
    model = UNet2DConditionModel(**blocks, **sizes, cross_attention_dim=4, attention_head_dim=1, **options)
    return model.eval()


def pipeline(name="StableDiffusionPipeline", **parts):
    import diffusers

    cls = getattr(diffusers, name)
    vae = diffusers.AutoencoderKL(block_out_channels=(2,), norm_num_groups=2).eval()
    parts = {
        "unet": unet(),
        "vae": vae,
        "scheduler": diffusers.EulerDiscreteScheduler(steps_offset=1),
    } | parts
    diffusers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    pipe = cls(**dict.fromkeys(cls._get_signature_keys(cls)[0]) | parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, steps, on_step=lambda pipe: pause(), **options):
    prompt = torch.ones(1, 2, 4, dtype=pipe.unet.dtype)
    return pipe(
        **{"prompt_embeds": prompt, "negative_prompt_embeds": -prompt, "guidance_scale": steps} | options,
        num_inference_steps=steps,
        generator=torch.Generator().manual_seed(steps),
        callback_on_step_end=lambda pipe, index, timestep, tensors: on_step(pipe) or tensors,
        output_type="pt",
    ).images


@needs("diffusers", "accelerate", "peft")
@cured_by("diffusers_sharing peft_sharing.scale_of_a_call", RACED)
def test_pipelines():
    from diffusers.hooks import apply_layerwise_casting
    from peft import LoraConfig

    def steps_made(on_step):
        made = []
        draw(pipe, 3, lambda view: made.append(on_step(view)))
        return len(made)

    def cancel(target):
        target._interrupt = True

    def denoise(scale):
        return model(*NOISY, cross_attention_kwargs={"scale": scale}).sample

    pipe = pipeline()
    twin = type(pipe)(**pipe.components)
    with finding_races() as races:
        each_gets_what_it_gets_alone(lambda: draw(pipe, 2), lambda: draw(pipe, 3))
    assert not races, races[0]
    each_gets_what_it_gets_alone(lambda: draw(pipe, 2), lambda: draw(twin, 3))
    stays, stops = (lambda: steps_made(pause)), lambda: steps_made(lambda _: pause() or cancel(pipe))
    assert (overlapping(stays, stops), overlapping(stops, stays)) == ((3, 1), (1, 3))
    workers = [(gate := Gate(), gate.hold(lambda gate=gate: steps_made(lambda _: gate()))) for _ in range(2)]
    cancel(pipe)
    assert [gate.open() or worker.result() for gate, worker in workers] == [1, 1]

    pipe = pipeline("StableDiffusionPAGPipeline")
    each_gets_what_it_gets_alone(lambda: draw(pipe, 2, pag_scale=3), lambda: draw(pipe, 2, pag_scale=0))

    pipe = pipeline()
    pipe.enable_model_cpu_offload(device="cpu")
    held = (gate := Gate()).hold(lambda: draw(pipe, 2, lambda _: gate()))
    assert not (other := Worker(lambda: draw(pipe, 2))).settle(or_stalls=True), "it did not wait"
    gate.open()
    assert torch.equal(held.result(), other.result())

    extra = {"addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 16}
    pipe = pipeline("StableDiffusionXLPipeline", unet=unet(addition_embed_type="text_time", **extra).half())
    pipe.vae.half().decoder.conv_in.register_forward_hook(pause)
    options = {"on_step": lambda _: None, "pooled_prompt_embeds": X.half(), "guidance_scale": 1}
    options["negative_prompt_embeds"] = None
    each_gets_what_it_gets_alone(lambda: draw(pipe, 1, **options), lambda: draw(pipe, 2, **options))
    assert pipe.vae.dtype is torch.float16

    (model := unet()).add_adapter(LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    model.conv_in.register_forward_hook(pause)
    each_gets_what_it_gets_alone(lambda: denoise(0.5), lambda: denoise(1.0))

    apply_layerwise_casting(layer := nn.Sequential(Pausing(4, 4)), torch.bfloat16, torch.float32)
    each_gets_what_it_gets_alone(lambda: layer(X), lambda: layer(2 * X))


def what_turns_see(installed):
    """Random calls and blocks, each on this thread or handed over, and all that they leave behind."""
    from accelerate import cpu_offload
    from peft import LoraConfig
    from peft.helpers import rescale_adapter_scale

    if installed:
        torch_threadsafe.install()
    torch.manual_seed(0)
    model, learnt, pipe, choose = tuned(), prompted(), pipeline(), random.Random(0).choice
    offloaded = cpu_offload(nn.Sequential(Pausing(4, 4)), torch.device("cpu"))
    pipe.unet.add_adapter(LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    calls = [
        lambda: model(X),
        lambda: model(X, adapter_names=[choose(["a", "b", "__base__", "absent"])]),
        lambda: copy.deepcopy(model)(X) if not blocks else None,
        lambda: model.set_adapter(choose("ab")),
        lambda: choose([model.base_model.disable_adapter_layers, model.base_model.enable_adapter_layers])(),
        lambda: learnt(TOKENS).logits,
        lambda: learnt.generate(input_ids=TOKENS, attention_mask=torch.ones(1, 3), max_new_tokens=1),
        lambda: offloaded(X * choose([0, 1, 1])),
        lambda: pipe.unet(*NOISY, cross_attention_kwargs={"scale": choose([0, 0.3, 1])})[0],
        lambda: draw(pipe, choose([1, 2])),
    ]
    managers = [model.disable_adapter, learnt.disable_adapter, lambda: rescale_adapter_scale(model, 0.3)]

    def act():
        try:
            result = choose(calls)()
        except (ValueError, ZeroDivisionError) as error:
            result = repr(error)
        return (
            result.tolist() if isinstance(result, torch.Tensor) else result,
            [weight.requires_grad for weight in model.parameters()],
            [
                (m.disable_adapters, m.scaling)
                for m in (*model.modules(), *pipe.unet.modules())
                if hasattr(m, "r")
            ],
            (getattr(pipe, "_num_timesteps", None), pipe.scheduler.step_index),
        )

    blocks, pool = [], ThreadPoolExecutor(1)
    for _ in range(150):
        if choose([0, 0, 1]) and len(blocks) < 3:
            blocks.append(choose(managers)())
            blocks[-1].__enter__()
        elif blocks and choose([0, 1]):
            blocks.pop().__exit__(None, None, None)
        yield choose([act, lambda: pool.submit(act).result(TIMEOUT), lambda: Worker(act).result()])()


@needs("diffusers", "accelerate", "peft")
@isolated(installed=False)
def test_threads_that_take_turns_see_what_they_see_on_stock():
    tuned(), pipeline()  # so that the two processes need not import
    for stock, patched in compare(what_turns_see):
        raise AssertionError(next(pair for pair in zip(stock, patched, strict=True) if pair[0] != pair[1]))
