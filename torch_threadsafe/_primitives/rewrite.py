"""Changes a function in place, by giving it a new `__code__`.

The function object stays the same. That reaches callers who imported or captured it earlier, keeps it
picklable, and keeps the many tables in which Dynamo knows functions by identity. A proxy does none of
this.

`redirect` serves where a function reads or assigns shared state by name, as in `global flag` or
`builtins.max = ...`, which no wrapper can intercept. It recompiles the installed source with just those
names pointing elsewhere, so no copy of torch's code is kept here and a missing name is noticed.

The new code finds its objects in globals named `_threadsafe_*`. They outlive `uninstall()`, because a
frame that is still running the new code needs them.
"""

import __future__

import ast
import inspect
import linecache
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import wrapt

from .._patch import Unrecognised
from .edits import Edits


class Attribute(NamedTuple):
    """A target for `redirect` that is read, and assigned, as `owner.name`."""

    owner: object
    name: str
    only_if: Sized | None = None
    """For a function that only reads: while this is empty, it reads the original name, which is faster."""


# For each redirected function: its own code, and the expression that now stands for each name.
_redirected: weakref.WeakKeyDictionary[FunctionType, tuple[CodeType, dict[str, str]]]
_redirected = weakref.WeakKeyDictionary()
# For each function wrapped in place: the copy that has its body now.
_bodies: weakref.WeakKeyDictionary[FunctionType, FunctionType] = weakref.WeakKeyDictionary()
# The code that such functions were given, which only calls the wrapper.
_forwarders: weakref.WeakSet[CodeType] = weakref.WeakSet()
_OUR_MODULES = ("torch_threadsafe._patches.", "torch_threadsafe._primitives.")


def redirect(edits: Edits, function: Any, targets: Mapping[str, object]) -> None:
    """Make the dotted names in `targets` mean something else within `function`."""
    function = _body(function)
    before: tuple[CodeType, dict[str, str]] = _redirected.get(function, (function.__code__, {}))
    code, expressions = before[0], dict(before[1])
    for name, target in targets.items():
        label = f"{function.__name__}_{name.replace('.', '_')}"
        if not isinstance(target, Attribute):
            expressions[name] = _bind(function, label, target)
            continue
        if isinstance(target.owner, ModuleType):
            label = target.owner.__name__.replace(".", "_")
        expressions[name] = f"{_bind(function, label, target.owner)}.{target.name}"
        if target.only_if is not None:
            expressions[name] += f" if {_bind(function, f'{name}_in_use', target.only_if)} else {name}"

    _set_code(edits, function, _rebuild(code, function.__globals__, expressions))
    _redirected[function] = code, expressions
    edits.on_undo(lambda: _redirected.__setitem__(function, before))


def wrap_in_place(edits: Edits, function: Any, wrapper: Callable[..., Any]) -> None:
    """Make `function` call `wrapper(original, ...)`, with its arguments by keyword where Python allows."""
    function = _body(function)
    code = function.__code__
    original = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__

    parameters = [
        parameter.replace(default=parameter.empty, annotation=parameter.empty)
        for parameter in inspect.signature(original).parameters.values()
    ]
    positional = code.co_posonlyargcount or code.co_flags & inspect.CO_VARARGS
    arguments = [
        f"{p.name}={p.name}"
        if p.kind is p.KEYWORD_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and not positional)
        else str(p)
        for p in parameters
    ]
    label = f"{function.__name__}_{code.co_firstlineno}_{wrapper.__name__}"
    arguments.insert(0, _bind(function, f"{label}_original", original))
    call = f"{_bind(function, f'{label}_wrapper', wrapper)}({', '.join(arguments)})"
    if code.co_flags & inspect.CO_GENERATOR:
        call = f"(yield from {call})"
    # The unreachable tuple keeps the free variables, which must match the function's closure.
    source = (
        f"def {code.co_name}{inspect.Signature(parameters)}: return {call}; [{', '.join(code.co_freevars)}]"
    )
    definition = ast.increment_lineno(ast.parse(source).body[0], code.co_firstlineno - 1)
    assert isinstance(definition, ast.FunctionDef)
    _set_code(edits, function, _compile(definition, code))
    _bodies[function] = original
    _forwarders.add(function.__code__)
    edits.on_undo(lambda: _bodies.pop(function))
    if function in _redirected:
        _redirected[original] = _redirected[function]
    if {"warnings", "warn"} <= set(code.co_names):
        keep_warning_location(edits, original)


def _body(function: Any) -> FunctionType:
    """The Python function that does the work, under proxies, bound methods and our own wrapping."""
    if type(function) is MethodType:
        return _body(function.__func__)
    if type(function) is not FunctionType and hasattr(function, "__wrapped__"):
        return _body(function.__wrapped__)
    if not isinstance(function, FunctionType):
        raise Unrecognised(f"{function!r} is not a Python function")
    return _body(_bodies[function]) if function in _bodies else function


def uses(function: Any, name: str) -> bool:
    """Whether `function`, as its author wrote it, mentions the global or attribute `name`."""
    function = _body(function)
    code = _redirected[function][0] if function in _redirected else function.__code__
    return any(name in inner.co_names for inner in code_tree(code))


def functions_of(module: ModuleType, containers: bool = False) -> list[FunctionType]:
    """The functions and methods defined in `module`, also those under decorators or in its dicts."""
    found: dict[FunctionType, None] = {}
    pending: list[Any] = list(vars(module).values())
    seen: set[int] = set()
    while pending:
        value = pending.pop()
        kind = type(value)  # isinstance() would wake lazy objects
        if id(value) in seen:
            continue
        seen.add(id(value))
        if kind is FunctionType:
            if value.__globals__ is vars(module):
                found[value] = None
            pending.append(vars(value).get("__wrapped__"))
        elif issubclass(kind, staticmethod | classmethod | wrapt.BaseObjectProxy):
            pending.append(value.__wrapped__)
        elif kind is dict and containers:
            pending += value.values()
        elif kind is property:
            pending += [value.fget, value.fset]
        elif issubclass(kind, type) and value.__module__ == module.__name__:
            pending += vars(value).values()
    return list(found)


def keep_warning_location(edits: Edits, function: Any) -> None:
    """For a function that is called through our wrappers: its warnings still name the line that they did."""
    redirect(edits, function, {"warnings.warn": _warn_past_wrappers})


def _warn_past_wrappers(message: Any, category: Any = None, stacklevel: int = 1) -> None:
    frame, level = sys._getframe(1), 2
    while stacklevel > 1 and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
        ours = frame.f_globals.get("__name__", "").startswith(_OUR_MODULES) or frame.f_code in _forwarders
        stacklevel -= not ours
    warnings.warn(message, category, level)


def code_tree(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_tree(constant)


def _bind(function: FunctionType, label: str, value: object) -> str:
    name = f"_threadsafe_{label}"
    function.__globals__[name] = value
    return name


def _set_code(edits: Edits, function: FunctionType, code: CodeType) -> None:
    previous, function.__code__ = function.__code__, code
    edits.on_undo(lambda: setattr(function, "__code__", previous))


def _rebuild(code: CodeType, module_globals: dict[str, Any], expressions: Mapping[str, str]) -> CodeType:
    lines = linecache.getlines(code.co_filename, module_globals)
    definition = _definition(code, lines)
    renamer = _Renamer(expressions, lines)
    definition.body = [renamer.visit(statement) for statement in definition.body]
    if missing := sorted(expressions.keys() - renamer.found):
        raise Unrecognised(f"{code.co_qualname} does not use {', '.join(missing)}")
    rebuilt = _compile(definition, code)
    # The file may have been upgraded since it was imported.
    replaced = set(re.findall(r"\w+", " ".join([*expressions, *expressions.values()])))
    if rebuilt.co_varnames != code.co_varnames or (set(rebuilt.co_names) ^ set(code.co_names)) - replaced:
        raise Unrecognised(f"the source of {code.co_qualname} is not what was imported")
    return rebuilt


def _definition(code: CodeType, lines: list[str]) -> ast.FunctionDef:
    """Parse the source of `code`. `inspect.getsource` would take most of the time of `install()`."""
    first, end = code.co_firstlineno, max(line or 0 for _, line, _, _ in code.co_positions())
    try:
        indent = lines[first - 1].removesuffix(lines[first - 1].lstrip())
        while end < len(lines) and lines[end].startswith((f"{indent} ", "\n")):
            end += 1
        header = ("if True:" if indent else "") + "\n" * (first - 1)
        node: Any = ast.parse(header + "".join(lines[first - 1 : end])).body[0]
        node = node.body[0] if indent else node
    except (SyntaxError, IndexError):
        node = None
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        raise Unrecognised(f"the source of {code.co_qualname} cannot be read")
    return node


def _compile(definition: ast.FunctionDef, like: CodeType) -> CodeType:
    """Compile `definition` so that it can stand in for `like`. Nothing is executed."""
    scope = like.co_qualname.split(".")[-2:-1]
    in_class = scope and scope[0].isidentifier()  # a method's `__private` names depend on its class
    name = scope[0] if in_class else definition.name
    declaration = "pass" if name in like.co_freevars else f"global {name}"
    source = f"def enclosing({', '.join(like.co_freevars)}):\n {declaration}\n"
    module = ast.parse(f"{source} class {name}: pass" if in_class else source)
    enclosing: Any = module.body[0]
    (enclosing.body[-1] if in_class else enclosing).body.append(definition)
    flags = like.co_flags & __future__.annotations.compiler_flag
    compiled = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    code = next(code for code in code_tree(compiled) if code.co_name == definition.name)
    if code.co_freevars != like.co_freevars:
        raise Unrecognised(f"{like.co_qualname} closes over {like.co_freevars}, not {code.co_freevars}")
    return code.replace(co_qualname=like.co_qualname, co_flags=like.co_flags)


class _Renamer(ast.NodeTransformer):
    def __init__(self, expressions: Mapping[str, str], lines: list[str]) -> None:
        self.expressions, self.lines = expressions, lines
        self.found: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt):  # most need no walk
            text = "".join(self.lines[node.lineno - 1 : node.end_lineno])
            if not any(name.rpartition(".")[2] in text for name in self.expressions):
                return node
        return super().visit(node)

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        name = _dotted(node)
        if name not in self.expressions:
            return self.generic_visit(node)
        self.found.add(name)
        replacement: Any = ast.parse(self.expressions[name], mode="eval").body
        if isinstance(replacement, ast.Name) and not isinstance(node.ctx, ast.Load):
            raise Unrecognised(f"{name} is assigned where it was expected to be read")
        replacement.ctx = node.ctx
        for part in ast.walk(replacement):
            ast.copy_location(part, node)
        assert isinstance(replacement, ast.AST)
        return replacement

    visit_Attribute = visit_Name


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"
