"""Triton's JIT and allocator, with a stand-in for the compiler, so that no GPU is needed."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race

from .support import cured_by, needs_triton


def nothing():
    pass


@needs_triton
@cured_by("triton_jit.compile_once", "compiled twice")
def test_two_first_launches_compile_once():
    import triton

    making_cache, compiling, compiled = Gate(), Gate(), []

    class Kernel(triton.JITFunction):
        def create_binder(self):
            making_cache()
            return {}, {}, None, None, None

        def ASTSource(self, *arguments):
            return None

        def compile(self, *arguments, **options):
            compiled.append(compiling() or object())
            return compiled[-1]

    def launch(key):
        found = kernel.device_caches[0][0].get(key)
        return found or kernel._do_compile(key, {}, 0, {}, SimpleNamespace(), {}, False)

    kernel = Kernel(nothing)
    compiling.reached.set()
    race(lambda: launch("a"), making_cache, lambda: launch("a"))
    compiling.reached.clear()
    first, second = race(lambda: launch("b"), compiling, lambda: launch("b"), may_wait=True)
    assert first is second and len(compiled) == 2, "a variant was compiled twice"


@needs_triton
@cured_by("triton_jit.allocator", "not inherited")
def test_an_allocator_reaches_the_work_that_its_setter_hands_out_and_no_other():
    import triton
    from triton.runtime import _allocation

    def used():
        return _allocation._allocator.get()

    def with_its_own():
        triton.set_allocator("own")
        return used(), Worker(used).result()

    with ThreadPoolExecutor(1) as older:
        assert isinstance(older.submit(used).result(TIMEOUT), _allocation.NullAllocator)
        triton.set_allocator("start-up")
        seen = [
            Worker(with_its_own).result(),
            Worker(used).result(),
            older.submit(used).result(TIMEOUT),
            used(),
        ]
    assert seen == [("own", "own"), "start-up", "start-up", "start-up"], "it was not inherited"
