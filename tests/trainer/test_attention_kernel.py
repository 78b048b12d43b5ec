"""The Triton attention kernel: on a GPU, and without one in Triton's interpreter."""

from unittest import mock

import numpy as np
import pytest
import torch

from dflash_train.drafter import attention, attention_check, masks
from dflash_train.drafter.rows import Document, Padding, draw_anchors, pack_row
from dflash_train.training import preflight
from tests.trainer.runs import finished, losses, tiny, tiny_config, train

# The documents' lengths, the most anchors in each, the block size, the window, and the heads.
CASES = {
    "documents off the tiles": ((200, 70, 9), 21, 6, None, (6, 2, 64)),
    "sliding": ((330,), 21, 8, 100, (4, 1, 128)),
    "keys that are shared out": ((260,), 70, 4, None, (8, 1, 64)),
    "no groups": ((150, 140), 9, 16, 1, (2, 2, 64)),
}
SETTINGS = "runtime.compile_mode=default", "runtime.block_lists=direct"
TARGET = (
    'target.random={model_type="qwen3", vocab_size=128, hidden_size=64, intermediate_size=128, '
    "num_hidden_layers=6, num_attention_heads=4, num_key_value_heads=2, head_dim=64}"
)
KERNEL_SIZES = ["--set", TARGET, "--set", "drafter.head_dim=64", "--set", "runtime.block_lists=direct"]


def error_in(case, device, dtype):
    lengths, anchors, block_size, window, heads = CASES[case]
    generator = np.random.default_rng(0)
    documents = [
        Document(np.zeros(n, np.int64), np.ones(n, bool), draw_anchors(np.ones(n, bool), anchors, generator))
        for n in lengths
    ]
    row = pack_row(documents, block_size, 7.0, Padding(blocks=4))
    return attention_check.kernel_error(row, window, heads, torch.device(device), dtype)


@pytest.fixture
def kernel_gpu():
    if not attention.uses_kernel(tiny_config(*SETTINGS).runtime, torch.device("cuda"), torch.bfloat16, 64):
        pytest.skip("needs a GPU that the kernel has tiles for")


def test_in_the_interpreter(monkeypatch):
    # Before 3.7 the interpreter cannot take a loop's length from a tensor under NumPy 2.4.
    pytest.importorskip("triton", "3.7" if np.lib.NumpyVersion(np.__version__) >= "2.4.0" else None)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    code = f"from {__name__} import *; assert all(error_in(c, 'cpu', torch.float32) < 1e-5 for c in CASES)"
    status, output = finished("-c", code)
    assert status == 0, output


def shared_memory(major, size):
    """The most bytes that a block takes, with the launches of a real call compiled for another GPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, create_function_from_signature

    target, sizes = GPUTarget("cuda", 10 * major, 32), []
    backend = triton.compiler.make_backend(target)

    def compile_only(kernel, *args, grid, warmup, **options):
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **options)
        options, *source = kernel._pack_args(backend, options, *bound)
        compiled = triton.compile(triton.compiler.ASTSource(kernel, *source), target, vars(options))
        sizes.append(compiled.metadata.shared)

    q, k, v = (
        torch.zeros(256, heads, size, dtype=torch.bfloat16, requires_grad=True) for heads in (32, 8, 8)
    )
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.dict(attention.BACKWARD_TILES, {(9, size): attention.BACKWARD_TILES[major, size]}),
    ):
        attention.attend(q, k, v, attention.Bounds(*torch.zeros(4, 256, dtype=torch.int32))).sum().backward()
    assert len(sizes) == 3
    return max(sizes)


@pytest.mark.parametrize(("major", "size"), attention.BACKWARD_TILES)
def test_the_tiles_fit_the_gpu_s_shared_memory(major, size):
    pytest.importorskip("triton")
    limit = 1024 * {9: 227, 12: 99}[major]
    status, output = finished(
        "-c", f"from {__name__} import *; print('bytes', shared_memory({major}, {size}))"
    )
    assert status == 0, output
    assert 0 < int(output.rpartition("bytes ")[2].split()[0]) <= limit


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(case, kernel_gpu):
    assert error_in(case, "cuda", torch.bfloat16) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_run_learns_as_it_does_with_flex_attention(mode, tmp_path, kernel_gpu):
    devices = "--target-devices", "cuda,cuda", "--drafter-devices", "cuda,cuda,cuda"
    for name in ("auto", "flex"):
        flags = *KERNEL_SIZES, *devices, "--compile-mode", mode, "--set", f"runtime.attention={name}"
        status, output = finished("-m", "dflash_train", *tiny(tmp_path / name, *flags, steps=12))
        assert status == 0, output
        assert "one document at a time" not in output
        assert "cuBLAS" not in output
    assert losses(tmp_path / "auto") == pytest.approx(losses(tmp_path / "flex"), abs=5e-3)
    assert losses(tmp_path / "auto") != losses(tmp_path / "flex")


@pytest.mark.parametrize(
    "setting", ["attention=flex", "attention=dense", "block_lists=create_block_mask", "compile_mode=none"]
)
def test_a_setting_that_asks_for_something_else_gets_it(setting, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    sizes = torch.device("cuda"), torch.bfloat16, 128
    assert attention.uses_kernel(tiny_config(*SETTINGS).runtime, *sizes)
    assert not attention.uses_kernel(tiny_config(*SETTINGS, f"runtime.{setting}").runtime, *sizes)


@pytest.mark.parametrize(("extra_keys", "status"), [(0, 0), (1, 1)])
def test_a_kernel_that_sees_one_key_too_many_is_refused(extra_keys, status, monkeypatch, tmp_path, capsys):
    def attend(q, k, v, mask):
        if isinstance(mask, attention.Bounds):
            mask = masks.grid_of(mask._replace(context_stop=mask.context_stop + extra_keys), len(k))
        return attention.attend(q, k, v, mask)

    monkeypatch.setattr(preflight, "uses_kernel", lambda *_: True)
    monkeypatch.setattr(attention_check, "attend", attend)
    assert train(tmp_path, steps=1) == status
    assert ("wrong results on cpu; set runtime.attention=flex" in capsys.readouterr().err) == bool(status)
