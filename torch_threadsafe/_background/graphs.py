"""A graph that Dynamo has traced, whose backend runs later and on another thread.

The backend gets the graph, fake tensors, and the settings of the thread that traced. So nothing that the
program does meanwhile can reach it. What it assumes beyond Dynamo's guards becomes `Graph.fits`.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .._core.context import Block

_AUTOCAST_DEVICES = ("cpu", "cuda")
_NEED_THE_CALL = (
    "get_external_object_by_index",  # a stream or an event, from a table of the trace in progress
    "flat_apply",  # a function with `nonstrict_trace`
    "trampoline_autograd_apply",  # an autograd.Function with `allow_in_graph`
)

TOUCHES = (
    "torch._dynamo.trace_rules: is_callable_allowed",
    "torch._guards: TracingContext CompileContext tracing compile_context",
    "torch._dynamo.guards: _get_closure_vars",
    "torch._C._dynamo.guards: GlobalStateGuard compute_overlapping_tensors",
    "torch._dynamo.utils: preserve_rng_state",
    "torch._subclasses.fake_tensor: is_fake",
    "torch.fx.experimental.symbolic_shapes: SYMPY_INTERP ShapeEnv.produce_guards_verbose",
    "torch.utils.checkpoint: noop_context_fn",
    "torch.overrides: _pop_mode_temporarily",
    "torch._C: _len_torch_function_stack",
)


class SettingsChanged(Exception):
    """A setting of the whole process, such as the default dtype, is not as it was for the trace."""


class Graph:
    """Made where Dynamo calls its backend. `run` is right for any call that passes Dynamo's guards."""

    compiled: Callable[..., Any] | None = None
    fits: Callable[[dict[str, Any]], bool] | None = None
    """Whether `compiled` is right too, from the frame's locals. None if it always is."""

    def __init__(self, module: torch.fx.GraphModule, inputs: list[Any]) -> None:
        self._forward = _eager_copy(module).forward  # Backends edit theirs.
        self.ends_in_break = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)
        self.leaves_the_cpu = any(isinstance(each, torch.Tensor) and not each.is_cpu for each in inputs)
        self._job: _Job | None = _Job(module, inputs)

    def run(self, *args: Any) -> Any:
        settings = ThreadSettings()
        try:
            with ExitStack() as stack:
                for _ in range(torch._C._len_torch_function_stack()):  # What they do is in the graph already.
                    stack.enter_context(torch.overrides._pop_mode_temporarily())
                return self._forward(*args)
        except BaseException:  # A graph has no `finally`, and would stay in the `with` blocks that it traced.
            settings.restore()
            raise

    def build(self, backend: Callable[..., Any], scoped: dict[Any, Any], guard_scope: dict[str, Any]) -> None:
        """Run `backend`, with the `scoped` values of the blocks that covered the call."""
        job, self._job = self._job, None
        if job is None or self.compiled is not None:  # It could not wait.
            return
        with Block(scoped), job.as_when_traced():
            known = set(job.shape_guards())
            compiled = backend(job.module, job.inputs)
            tests = [test for test in job.shape_guards() if test not in known] + job.alias_guards()
        if not callable(compiled):
            raise TypeError(f"the backend returned {type(compiled).__name__}, not a function")
        if tests:  # They are Python expressions over the locals L and the globals G, like Dynamo's own.
            names = (
                torch.fx.experimental.symbolic_shapes.SYMPY_INTERP | torch._dynamo.guards._get_closure_vars()
            )
            names |= {"G": guard_scope, "___aliasing": _aliasing}
            self.fits = eval("lambda L: " + " and ".join(f"({test})" for test in tests), names)
        self.compiled = compiled


def can_wait(module: torch.fx.GraphModule) -> bool:
    """Whether the backend needs nothing of the call but the graph."""
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    targets = [node.target for graph in graphs for node in graph.nodes]
    return not any(
        is_run_by_the_compiler(each) or getattr(each, "__name__", "").startswith(_NEED_THE_CALL)
        for each in targets
    )


def is_run_by_the_compiler(value: Any) -> bool:
    """The compiler runs a function that has `allow_in_graph`, and keeps for good whatever that reads."""
    is_allowed = torch._dynamo.trace_rules.is_callable_allowed(value)
    return is_allowed and str(value.__module__).partition(".")[0] not in ("torch", "einops")


class _Job:
    """What the backend needs, as it was during the trace. It keeps none of the call's tensors alive."""

    def __init__(self, module: torch.fx.GraphModule, inputs: list[Any]) -> None:
        tracing: Any = torch._guards.TracingContext.get()
        self._compiling = torch._guards.CompileContext.try_get()
        self._tracing, self._mode = tracing, tracing.fake_mode
        self._tracked = list(self._mode.shape_env.tracked_fakes or ())
        self._settings, self._global_state = ThreadSettings(), torch._C._dynamo.guards.GlobalStateGuard()
        self.module, self.inputs = module, [self._fake(each) for each in inputs]

        tensors = {
            node.meta["grapharg"].source.name: (value, node.meta["example_value"])
            for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
            if "grapharg" in node.meta
            and _has_storage(value)
            and not node.meta["grapharg"].pass_arg_as_tensor
        }
        self._writes = any(traced._version for _, traced in tensors.values())
        storages = [value.untyped_storage()._cdata for value, _ in tensors.values()]
        watched = {  # A model has too many parameters to look at in each call.
            name: value
            for (name, (value, _)), storage in zip(tensors.items(), storages, strict=True)
            if type(value) is not torch.nn.Parameter or storages.count(storage) > 1
        }
        self._same_aliasing = f"___aliasing({', '.join(watched)}) == {_aliasing(*watched.values())}"

    def _fake(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or torch._subclasses.fake_tensor.is_fake(value):
            return value
        symbolic = self._tracing.tensor_to_context.get(value)
        source = symbolic and symbolic.tensor_source
        return self._mode.from_tensor(value, static_shapes=False, symbolic_context=symbolic, source=source)

    @contextmanager
    def as_when_traced(self) -> Iterator[None]:
        guards = torch._guards
        with (
            self._settings.on_worker(),
            guards.compile_context(self._compiling),
            guards.tracing(self._tracing),
        ):
            self._mode.shape_env.frozen = False  # or it would not record what the backend assumes
            self._require_global_state()
            yield
            self._require_global_state()

    def _require_global_state(self) -> None:
        if not self._global_state.check():
            raise SettingsChanged(self._global_state.reason().strip())

    def shape_guards(self) -> list[str]:
        if not self._mode.shape_env.var_to_range:
            return []
        (python,) = self._mode.shape_env.produce_guards_verbose(
            [each.fake for each in self._tracked],
            [each.source for each in self._tracked],
            input_contexts=[each.symbolic_context for each in self._tracked],
            langs=("python",),
        )
        return list(python.exprs)

    def alias_guards(self) -> list[str]:
        """Compiled code that writes to an input is right only for inputs that share memory as these did."""
        return (
            [self._same_aliasing] if self._writes or self._tracing.guards_context.aotautograd_guards else []
        )


def _has_storage(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def _aliasing(*tensors: torch.Tensor) -> list[tuple[int, ...]]:
    """For each tensor that overlaps another: its position, which storage it is in, and where in that."""
    sharing: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        sharing.setdefault(tensor.untyped_storage()._cdata, []).append(index)
    overlapping = torch._C._dynamo.guards.compute_overlapping_tensors
    return [
        (index, group[0], int(tensors[index].storage_offset()), tensors[index].untyped_storage().nbytes())
        for group in sharing.values()
        if len(group) > 1
        for index in sorted(group[i] for i in overlapping([tensors[each] for each in group], symbolic=False))
    ]


def _eager_copy(module: Any) -> Any:
    """A copy of a graph module and of those inside it, with the same tensors.

    Two operators only mark a region for the backend. Run as they are, one would recompute with another
    dropout mask, and the other has no backward pass. So they become the program's own checkpoint or call.
    """
    if not isinstance(module, torch.fx.GraphModule):
        return module
    graph = copy.deepcopy(module.graph)
    targets = {node.target for node in graph.nodes if node.op in ("get_attr", "call_module")}
    attributes = {target: _eager_copy(operator.attrgetter(target)(module)) for target in targets}
    for node in graph.nodes:
        if (name := getattr(node.target, "__name__", "")) == "tag_activation_checkpoint":
            body, checkpoints = attributes[node.args[0].target], torch.utils.checkpoint
            contexts = body.meta.get("_checkpoint_context_fn", checkpoints.noop_context_fn)
            attributes[node.args[0].target] = functools.partial(
                checkpoints.checkpoint, body, use_reentrant=False, context_fn=contexts
            )
            node.target, node.kwargs = operator.call, {}
        elif name == "invoke_subgraph":  # Its second argument is the region's name.
            node.target, node.args = operator.call, (node.args[0], *node.args[2:])
    made = torch.fx.GraphModule(attributes, graph)
    made.meta.update(module.meta)
    return made


class ThreadSettings:
    """What torch keeps for each thread, and a graph can both depend on and change."""

    def __init__(self) -> None:
        self.inference, self._nesting = torch.is_inference_mode_enabled(), _autocast_nesting()
        setters: list[Callable[[], object]] = [
            functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()),
            functools.partial(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled()),
        ]
        for device in _AUTOCAST_DEVICES:
            setters += [
                functools.partial(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device)),
                functools.partial(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device)),
            ]
        if torch.cuda.is_initialized():
            setters.append(functools.partial(torch.cuda.set_device, torch.cuda.current_device()))
        self._setters = setters

    @contextmanager
    def on_worker(self) -> Iterator[None]:
        with torch._dynamo.utils.preserve_rng_state(), torch.inference_mode(self.inference):
            own = ThreadSettings()
            try:
                self.restore()
                yield
            finally:
                own.restore()

    def restore(self) -> None:
        for setter in self._setters:
            setter()
        for _ in range(_autocast_nesting() - self._nesting):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
