"""Finds out whether your own code is safe to call from several threads. Needs no pytest or `install()`."""

import asyncio
import dataclasses
import inspect
import pickle
import random
import reprlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ._finder.tracing import finding_races, running
from ._stacks import current_frames, outwards_from

__all__ = ["hammer"]

_SWITCH_SECONDS = 1e-5  # so that threads interrupt each other nearly anywhere
_FRAMES_SHOWN = 12
_MOST_RESULTS = 16  # different ones, kept for each input
_REPEATS = 8  # of a call alone, to see whether it is random
_FINDER_SECONDS = 30

_Differ = Callable[[Any, Any], str | None]


class _Hang(AssertionError):
    pass


class _Result(NamedTuple):
    value: Any
    thread: str
    stacks: str


def hammer(
    function: Callable[..., Any],
    inputs: Sequence[tuple[Any, ...] | Mapping[str, Any]],
    *,
    threads: int = 8,
    rounds: int = 20,
    timeout: float = 300,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Call `function` from several threads at once, and compare with the same calls made one at a time.

    The threads go first, after `torch.compiler.reset()`, so they meet whatever happens on first use. Each
    call gets its own copies of the tensors and containers among its arguments. A coroutine is run to its
    end, and a generator gives the list of its items.

    Args:
        inputs: For each call, a tuple of arguments or a dict of keyword arguments.
        rounds: How often each thread calls with each input. The threads start every round together.
        timeout: Seconds for all the threads' calls, and as many again for those made one at a time.
        rtol, atol: For comparing tensors and floats, as in `torch.testing.assert_close`.

    Raises:
        AssertionError: A call gave another value, raised or hung. It shows the input, the stacks and
            what the race finder sees, or says that the function is random.
    """
    inputs = list(inputs)
    if not inputs or threads < 1 or rounds < 1:
        raise ValueError("hammer() needs at least one input, one thread and one round")
    if wrong := [each for each in inputs if not isinstance(each, tuple | Mapping)]:
        raise TypeError(f"each input must be a tuple of arguments or a dict, not a {type(wrong[0]).__name__}")
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()

    def differ(got: Any, want: Any) -> str | None:
        return _difference(got, want, rtol, atol)

    try:
        _compare(function, inputs, threads, rounds, timeout, differ)
    except _Hang:
        raise
    except AssertionError as failure:
        failure.args = ("\n".join([str(failure), *_races(function, inputs, threads, timeout)]),)
        raise


def _compare(
    function: Callable[..., Any],
    inputs: list[Any],
    threads: int,
    rounds: int,
    timeout: float,
    differ: _Differ,
) -> None:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        together = _Run(function, inputs, threads, differ).results(rounds, timeout)
    finally:
        sys.setswitchinterval(usual)
    alone = _Run(function, inputs, 1, differ).results(1, timeout)
    for index, (results, (want,)) in enumerate(zip(together, alone, strict=True)):
        for got in results:
            if difference := differ(got.value, want.value):
                if cause := _variation(function, inputs[index], differ, timeout):
                    raise AssertionError(f"With {_call(inputs, index)} {cause}\n{difference}\n")
                raise AssertionError(
                    f"{_call(inputs, index)} gave thread {got.thread} another value than it gives alone:\n"
                    f"{difference}\n\nAs that call returned:\n{got.stacks}"
                )


class _Run:
    def __init__(
        self,
        function: Callable[..., Any],
        inputs: list[Any],
        threads: int,
        differ: _Differ,
    ) -> None:
        self._function, self._inputs, self._differ = function, inputs, differ
        self._barrier = threading.Barrier(threads)
        self._threads: list[threading.Thread] = []
        self._calling: dict[str, int] = {}  # by thread, the input of the call that it is in
        self._results: list[list[_Result]] = [[] for _ in inputs]
        self._failures: list[tuple[str, BaseException]] = []
        self._over = threading.Event()

    def results(self, rounds: int, timeout: float) -> list[list[_Result]]:
        """For each input, the different values that it gave."""
        count, deadline = self._barrier.parties, time.monotonic() + timeout
        self._threads = [
            threading.Thread(target=self._work, args=(n, rounds, timeout), name=f"hammer-{n}", daemon=True)
            for n in range(count)
        ]
        try:
            for thread in self._threads:
                thread.start()
            for thread in self._threads:
                thread.join(max(0, deadline - time.monotonic()))
            hung = [f"{name} in {_call(self._inputs, index)}" for name, index in self._calling.copy().items()]
            stacks = self._stacks()
        finally:
            self._over.set()
            self._barrier.abort()
        how = f"beside {count - 1} other threads" if count > 1 else "when called alone"
        for message, error in self._failures[:1]:
            raise AssertionError(f"{how.capitalize()}, {message}") from error
        if stacks:
            raise _Hang(f"Not done after {timeout:g} s {how}: {'; '.join(hung)}\n\n{stacks}")
        return self._results

    def _work(self, number: int, rounds: int, timeout: float) -> None:
        count = len(self._inputs)
        for round_ in range(rounds):
            try:
                self._barrier.wait(2 * timeout)
            except threading.BrokenBarrierError:
                return
            for step in range(count):
                # Half the threads begin with the same input; the others are spread over the rest.
                if self._over.is_set() or not self._call(
                    (round_ + step + number % 2 * (number + 1) // 2) % count
                ):
                    return

    def _call(self, index: int) -> bool:
        name = threading.current_thread().name
        self._calling[name] = index
        try:
            value = _outcome(self._function, self._inputs[index])
            seen = self._results[index]
            if len(seen) < _MOST_RESULTS and all(self._differ(value, other.value) for other in seen):
                seen.append(_Result(value, name, self._stacks()))
        except BaseException as error:
            stacks, raised = self._stacks(), traceback.format_exception(error)
            headline = f"{_call(self._inputs, index)} raised {raised[-1].rstrip()} on {name}"
            self._failures.append((f"{headline}\n{''.join(raised)}\n{stacks}", error))
            self._over.set()
            self._barrier.abort()
            return False
        finally:
            del self._calling[name]
        return True

    def _stacks(self) -> str:
        """Where each thread is within `function`."""
        frames, stacks = current_frames(), {}
        for thread in self._threads:
            if thread.is_alive() and thread.ident in frames:
                stack = [(frame.f_code, frame.f_lineno) for frame in outwards_from(frames[thread.ident])]
                ours = [depth for depth, (code, _) in enumerate(stack) if code.co_filename == __file__]
                in_call = any(code is _outcome.__code__ for code, _ in stack)
                stacks[thread.name] = stack[: ours[0]][:_FRAMES_SHOWN] if in_call else []
        del frames  # They keep other threads' tensors alive.
        return "".join(f"Thread {name}:\n{_formatted(stack)}" for name, stack in stacks.items())


def _outcome(function: Callable[..., Any], given: Any) -> Any:
    async def awaited(value: Any) -> Any:
        return [_copied(item) async for item in value] if inspect.isasyncgen(value) else await value

    arguments = _copied(given if isinstance(given, tuple) else dict(given), keep_grad=True)
    value = function(*arguments) if isinstance(given, tuple) else function(**arguments)
    if inspect.isawaitable(value) or inspect.isasyncgen(value):
        value = asyncio.run(awaited(value))
    return [_copied(item) for item in value] if inspect.isgenerator(value) else _copied(value)


def _random_states() -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    return [random.getstate(), numpy and pickle.dumps(numpy.get_state()), *(each.tolist() for each in states)]


def _variation(function: Callable[..., Any], given: Any, differ: _Differ, timeout: float) -> str:
    """Why a call gives different values even when it is alone, or "" if it does not."""

    def call() -> Any:
        before, value = _random_states(), _outcome(function, given)
        drew.append(before != _random_states())
        return value

    drew: list[bool] = []
    if len(_Run(call, [()], 1, differ).results(_REPEATS, timeout)[0]) == 1:
        return ""
    if any(drew):
        return "this function is random: it gives different values when it is called alone, too. Seed it."
    return "its values differ when it is called alone, too. It keeps state, or has a generator of its own."


def _races(function: Callable[..., Any], inputs: list[Any], threads: int, timeout: float) -> list[str]:
    """What the race finder has seen, if it is on, or else what it sees in one more round."""
    if running:
        return running[-1].watcher.reports
    with finding_races() as reports, suppress(AssertionError):
        _Run(function, inputs, threads, lambda *_: None).results(1, min(timeout, _FINDER_SECONDS))
    return reports


def _formatted(stack: list[tuple[CodeType, int]]) -> str:
    entries = [traceback.FrameSummary(code.co_filename, line, code.co_name) for code, line in stack[::-1]]
    return "".join(traceback.format_list(entries)) or "  between calls\n"


def _copied(value: Any, keep_grad: bool = False) -> Any:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, torch.nn.Parameter) and keep_grad:
            return tensor
        return tensor.detach().clone().requires_grad_(keep_grad and tensor.requires_grad)

    return pytree.tree_map_only(torch.Tensor, copy, value)


def _difference(got: Any, want: Any, rtol: float | None, atol: float | None) -> str | None:
    """In words, or None if there is none."""
    (ours, our_shape), (theirs, their_shape) = (
        pytree.tree_flatten_with_path(got),
        pytree.tree_flatten_with_path(want),
    )
    if our_shape != their_shape:
        return f"{reprlib.repr(got)} has another structure than {reprlib.repr(want)}"
    for (path, a), (_, b) in zip(ours, theirs, strict=True):
        where = f"result{pytree.keystr(path)}"
        if isinstance(a, torch.Tensor | float | complex) or hasattr(a, "__array__"):
            try:
                torch.testing.assert_close(a, b, rtol=rtol, atol=atol, equal_nan=True)
            except (AssertionError, TypeError) as error:
                return f"{where}: {error}"
        elif a is not b and type(a) is type(b) and _compares_by_fields(a):
            if difference := _difference(vars(a), vars(b), rtol, atol):
                return f"vars({where}){difference.removeprefix('result')}"
        elif a != b:
            return f"{where} is {reprlib.repr(a)}, not {reprlib.repr(b)}"
    return None


def _compares_by_fields(value: Any) -> bool:
    """A dataclass's own `==` fails on tensors, and that of an object such as a cache knows only identity."""
    kind: Any = type(value)
    by_identity = kind.__eq__ is object.__eq__ and not callable(value)
    return hasattr(value, "__dict__") and (by_identity or dataclasses.is_dataclass(value))


def _call(inputs: Sequence[Any], index: int) -> str:
    return f"input {index}, {' '.join(_brief.repr(inputs[index]).split())},"


_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 200
