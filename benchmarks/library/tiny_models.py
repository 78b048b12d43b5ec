"""Tiny models of transformers and pipelines of diffusers, with random weights, for the sweep.

Each builder gives the object to share, and `ask(obj, n)`: request `n`, with its own input and options.
"""

import functools

import diffusers as d
import torch
import transformers as t

SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim attention_hidden_size lru_width output_hidden_size",
    16: """intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff hidden_dim d_inner n_inner
        moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size decoder_hidden_size""",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
        num_experts_per_tok""",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads attention_heads num_experts num_local_experts""",
    8: "head_dim d_kv d_head rotary_dim",
    64: "vocab_size",
    1: "pad_token_id bos_token_id decoder_start_token_id",
}
WAVE = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
ROTARY = {"position_embeddings_type": "rotary"}
PICTURE = {"image_size": 16, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}


def config_of(name, **options):
    cls = t.CONFIG_MAPPING[name]
    known = cls().to_dict()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in known}
    return cls(**sizes | options)


def random(n, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(n))


def tokens(n):
    return torch.randint(3, 60, (1 + n % 2, 6 + 3 * n), generator=torch.Generator().manual_seed(n))


def generate(model, n, **inputs):
    options = {"max_new_tokens": 3 + n, "do_sample": False, "repetition_penalty": 1 + n / 10}
    output = model.generate(**options | inputs, output_logits=True, return_dict_in_generate=True)
    return output["sequences"], *(output.get("logits") or ())


def write(model, n):
    return generate(model, n, input_ids=tokens(n))


def encode(inputs):
    return lambda model, n: model(inputs(n), output_hidden_states=bool(n % 2))[0]


def transcribe(model, n):
    options = {"return_token_timestamps": True} if n == 3 else {}
    options |= {"max_new_tokens": 4 + n, "return_dict_in_generate": True}
    return model.generate(random(n, 1, 8, 32), **options)["sequences"]


def describe(model, n):
    """A picture of 2 by `1 + n` tokens, and then text."""
    text = torch.tensor([[3, 60, *[61] * 2 * (1 + n), 62, 4, 5 + n]])
    picture = {
        "pixel_values": random(n, 8 * (1 + n), 24),
        "image_grid_thw": torch.tensor([[1, 4, 2 + 2 * n]]),
    }
    return generate(model, n, input_ids=text, mm_token_type_ids=(text == 61).int(), **picture)


def speak(model, n):
    options = {"depth_decoder_do_sample": False, "depth_decoder_suppress_tokens": [*range(n, 64, 2 + n % 2)]}
    return generate(model, n, input_ids=tokens(n), repetition_penalty=1.0, **options)


def build(auto, name, ask, **options):
    model = auto.from_config(config_of(name, **options)).eval()
    if model.can_generate():
        model.generation_config.update(eos_token_id=2 if "speech" in name else None, decoder_start_token_id=1)
    if name == "whisper":
        model.generation_config.update(eos_token_id=2, _from_model_config=False)
        model.generation_config.alignment_heads = [[0, 0]]
    return model, ask


def each(auto, names, ask, **options):
    return {name: functools.partial(build, auto, name, ask, **options) for name in names.split()}


def listen(model, n):
    features = random(n, 1 + n % 2, 40 + 16 * n, 8)
    mask = torch.ones(features.shape[:2], dtype=torch.long)
    return model.generate(input_features=features, attention_mask=mask, max_new_tokens=12).sequences


LISTENER = {"num_mel_bins": 8, "subsampling_conv_channels": 4, "hidden_size": 16, "intermediate_size": 16}
LISTENER |= {"num_hidden_layers": 1, "num_attention_heads": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
LONGROPE |= {"rope_theta": 1e4, "original_max_position_embeddings": 12}
READER = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64}
READER |= {"num_attention_heads": 2, "num_key_value_heads": 2}
READER |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}}
VIEWER = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
MARKERS = {"vision_start_token_id": 60, "image_token_id": 61, "vision_end_token_id": 62}
CODEBOOKS = {"num_codebooks": 3, "vocab_size": 64, "head_dim": 8}
SPEAKER = {"text_vocab_size": 64, "codebook_pad_token_id": 63, **CODEBOOKS}
SPEAKER |= {
    "depth_decoder_config": READER | CODEBOOKS | {"backbone_hidden_size": 32, "rope_parameters": None}
}
SPEAKER |= {
    "codec_config": {"model_type": "mimi", "num_filters": 2, "num_hidden_layers": 0, "num_quantizers": 3}
}
CAUSAL, SEQ2SEQ, BASE = t.AutoModelForCausalLM, t.AutoModelForSeq2SeqLM, t.AutoModel
read, look = encode(tokens), encode(lambda n: random(n, 1 + n, 3, 16, 16))
hear = encode(lambda n: random(n, 1, 400 + 100 * n))

TRANSFORMERS = {
    **each(CAUSAL, "gpt2 mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 gemma3_text phi phi3", write),
    **each(CAUSAL, "opt bloom gpt_neox gptj olmo2 granite starcoder2 mamba xglm", write),
    **each(CAUSAL, "llama", write, rope_parameters=LONGROPE, max_position_embeddings=48),
    **each(CAUSAL, "rwkv", write, rescale_every=1),
    **each(CAUSAL, "recurrent_gemma", write, num_hidden_layers=3),
    **each(SEQ2SEQ, "t5 bart marian pegasus m2m_100", write),
    **each(SEQ2SEQ, "nllb-moe", write, encoder_sparse_step=1, decoder_sparse_step=1),
    **each(BASE, "bert roberta distilbert albert electra deberta-v2 modernbert", read),
    **each(t.AutoModelForMaskedLM, "funnel", read, block_sizes=[1, 1]),
    **each(BASE, "vit deit beit dinov2 clip_vision_model siglip_vision_model", look, **PICTURE),
    **each(BASE, "resnet", look, **STAGES),
    **each(BASE, "convnext", look, **STAGES, num_stages=2),
    **each(
        t.AutoModelForImageTextToText,
        "qwen2_vl",
        describe,
        text_config=READER,
        vision_config=VIEWER,
        **MARKERS,
    ),
    **each(BASE, "wav2vec2 hubert wavlm", hear, **WAVE),
    **each(BASE, "wav2vec2-conformer", hear, **WAVE, **ROTARY),
    **each(BASE, "wav2vec2-bert", encode(lambda n: random(n, 1, 10 + n, 160)), **ROTARY),
    **each(
        t.AutoModelForSpeechSeq2Seq,
        "whisper",
        transcribe,
        num_mel_bins=8,
        max_source_positions=16,
        begin_suppress_tokens=None,
    ),
    **each(
        t.AutoModelForSpeechSeq2Seq,
        "speech_to_text",
        lambda model, n: generate(model, n, input_features=random(n, 1, 20 + 4 * n, 80)),
        conv_channels=8,
    ),
    **each(t.AutoModelForTextToWaveform, "csm", speak, **SPEAKER),
    **each(t.AutoModelForRNNT, "parakeet_rnnt", listen, encoder_config=LISTENER, blank_token_id=1),
    **each(t.AutoModelForTDT, "parakeet_tdt", listen, encoder_config=LISTENER, blank_token_id=1),
}


def unet(**options):
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    sizes = {"sample_size": 8, "block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
    return d.UNet2DConditionModel(**blocks, **sizes, cross_attention_dim=8, attention_head_dim=2, **options)


def vae(**options):
    return d.AutoencoderKL(block_out_channels=(4,), norm_num_groups=4, **options)


def pipeline(cls, inputs, **parts):
    def ask(pipe, n):
        generator = torch.Generator().manual_seed(n)
        return pipe(**inputs(n), num_inference_steps=3 + n, generator=generator, output_type="np")[0]

    pipe = cls(**dict.fromkeys(cls._get_signature_keys(cls)[0]) | parts)
    pipe.set_progress_bar_config(disable=True)
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return pipe, ask


def stable(cls, scheduler, more=lambda n: {}, **parts):
    def inputs(n):
        prompts = {"prompt_embeds": random(n, 1, 4, 8), "negative_prompt_embeds": torch.zeros(1, 4, 8)}
        return prompts | {"guidance_scale": 2.0 + n} | more(n)

    return pipeline(cls, inputs, **{"unet": unet(), "vae": vae(), "scheduler": scheduler} | parts)


def with_picture(n):
    return {"image": random(n, 1, 3, 8, 8).sigmoid()}


def with_lora():
    from peft import LoraConfig

    (model := unet()).add_adapter(LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    scheduler, scale = d.DDIMScheduler(), lambda n: {"cross_attention_kwargs": {"scale": 2.0**-n}}
    reader = t.CLIPTextModel(config_of("clip_text_model"))
    return stable(d.StableDiffusionPipeline, scheduler, scale, unet=model, text_encoder=reader)


def controlled():
    model = unet()
    control = d.ControlNetModel.from_unet(model, conditioning_embedding_out_channels=(4,))
    cls, scheduler = d.StableDiffusionControlNetPipeline, d.UniPCMultistepScheduler()
    return stable(cls, scheduler, with_picture, unet=model, controlnet=control)


def xl():
    def inputs(n):
        prompts = {"prompt_embeds": random(n, 1, 4, 8).half(), "pooled_prompt_embeds": random(n, 1, 8).half()}
        return prompts | {"guidance_scale": 1}

    extra = {"addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 20}
    parts = {"unet": unet(addition_embed_type="text_time", **extra).half(), "vae": vae().half()}
    return pipeline(d.StableDiffusionXLPipeline, inputs, **parts, scheduler=d.EulerDiscreteScheduler())


def flux():
    def inputs(n):
        prompts = {"prompt_embeds": random(n, 1, 4, 8), "pooled_prompt_embeds": random(n, 1, 8)}
        return prompts | {"height": 8, "width": 8 + 2 * n}

    sizes = {"num_layers": 1, "num_single_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
    model = d.FluxTransformer2DModel(
        in_channels=16, joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8), **sizes
    )
    model.enable_cache(d.FirstBlockCacheConfig(threshold=0.5))
    parts = {"transformer": model, "vae": vae(shift_factor=0.1)}
    return pipeline(d.FluxPipeline, inputs, **parts, scheduler=d.FlowMatchEulerDiscreteScheduler())


def wan():
    def inputs(n):
        sizes = {"height": 16, "width": 16, "num_frames": 5 + 4 * (n % 2)}
        return sizes | {"prompt_embeds": random(n, 1, 4, 8), "guidance_scale": 1}

    model = d.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=8, ffn_dim=8, num_layers=1, rope_max_seq_len=32
    )
    parts = {"transformer": model, "vae": d.AutoencoderKLWan(base_dim=3, dim_mult=[1] * 4, num_res_blocks=1)}
    return pipeline(d.WanPipeline, inputs, **parts, scheduler=d.FlowMatchEulerDiscreteScheduler())


def unconditional(cls, scheduler):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    model = d.UNet2DModel(8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=4, **blocks)
    return pipeline(cls, lambda n: {"batch_size": 1 + n % 2}, unet=model, scheduler=scheduler)


DIFFUSERS = {
    "stable diffusion": lambda: stable(d.StableDiffusionPipeline, d.PNDMScheduler(skip_prk_steps=True)),
    "image to image": lambda: stable(
        d.StableDiffusionImg2ImgPipeline, d.DPMSolverMultistepScheduler(), with_picture
    ),
    "inpainting": lambda: stable(
        d.StableDiffusionInpaintPipeline,
        d.EulerAncestralDiscreteScheduler(),
        lambda n: with_picture(n) | {"mask_image": random(n, 1, 1, 8, 8).sigmoid()},
    ),
    "perturbed attention": lambda: stable(
        d.StableDiffusionPAGPipeline, d.HeunDiscreteScheduler(), lambda n: {"pag_scale": n}
    ),
    "LoRA scale": with_lora,
    "ControlNet": controlled,
    "SDXL in float16": xl,
    "Flux with a block cache": flux,
    "Wan video": wan,
    "DDPM": lambda: unconditional(d.DDPMPipeline, d.DDPMScheduler()),
    "DDIM": lambda: unconditional(d.DDIMPipeline, d.DDIMScheduler()),
}
