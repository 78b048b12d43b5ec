"""Makes code objects that can stand in for a function's own. Nothing that is compiled here is executed.

This works on text, not on syntax trees, which would take most of the time of `install()`.
"""

import __future__

import inspect
import linecache
import re
from collections.abc import Mapping
from types import CodeType
from typing import Any

from .._patch import Unrecognised


def code_tree(code: CodeType) -> list[CodeType]:
    """`code`, and that of the functions defined in it."""
    found = [code]
    for each in found:
        found += [constant for constant in each.co_consts if type(constant) is CodeType]
    return found


def with_names_replaced(
    code: CodeType, module_globals: dict[str, Any], expressions: Mapping[str, str]
) -> CodeType:
    """Recompile `code` from its source, with each dotted name in `expressions` replaced by its expression.

    A name is found through the source positions of the instructions. So it is replaced only where the
    compiler took it for an expression, and not in a string, a comment or a `global` statement.
    """
    positions = set[Any]().union(*(inner.co_positions() for inner in code_tree(code)))
    first = code.co_firstlineno
    lines = _definition(code, module_globals, max([last or 0 for _, last, _, _ in positions]))
    likely = {number for name in expressions for number, line in enumerate(lines, first) if name in line}
    spans = [
        (line, start, end) for line, last, start, end in positions if line in likely and line == last and end
    ]
    missing = set(expressions)
    encoded = {number: lines[number - first].encode() for number in likely}  # columns count bytes
    for number, start, end in sorted(spans, reverse=True):
        if (name := encoded[number][start:end].decode(errors="replace")) in expressions:
            missing.discard(name)
            line = lines[number - first].encode()
            lines[number - first] = f"{line[:start].decode()}{expressions[name]}{line[end:].decode()}"
    if missing:
        raise Unrecognised(f"{code.co_qualname} does not use {', '.join(sorted(missing))}")
    rebuilt = _compile("".join(lines), code)
    # The file may have been upgraded since it was imported.
    replaced = set(re.findall(r"\w+", " ".join([*expressions, *expressions.values()])))
    if rebuilt.co_varnames != code.co_varnames or (set(rebuilt.co_names) ^ set(code.co_names)) - replaced:
        raise Unrecognised(f"the source of {code.co_qualname} is not what was imported")
    return rebuilt


def forwarder(code: CodeType, wrapper: str, original: str) -> CodeType:
    """Code with the parameters of `code`, which passes `original` and all of them to `wrapper`."""
    names, count = list(code.co_varnames), code.co_argcount
    positional, keywords = names[:count], names[count : count + code.co_kwonlyargcount]
    rest = iter(names[count + code.co_kwonlyargcount :])
    star = [f"*{next(rest)}"] if code.co_flags & inspect.CO_VARARGS else []
    double_star = [f"**{next(rest)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []

    parameters = [*positional, *(star or ["*"] * bool(keywords)), *keywords, *double_star]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    elif not star:
        positional, keywords = [], positional + keywords
    arguments = [original, *positional, *star, *(f"{name}={name}" for name in keywords), *double_star]
    call = f"{wrapper}({', '.join(arguments)})"
    if code.co_flags & inspect.CO_GENERATOR:
        call = f"(yield from {call})"
    # The unreachable list keeps the free variables, which must match the function's closure.
    return _compile(
        f"    def {code.co_name}({', '.join(parameters)}): return {call}; [{', '.join(code.co_freevars)}]",
        code,
    )


def _definition(code: CodeType, module_globals: dict[str, Any], end: int) -> list[str]:
    """The lines that define `code`. `end` is the last that has an instruction; more may belong to it."""
    lines, first = linecache.getlines(code.co_filename, module_globals), code.co_firstlineno
    if len(lines) < end:
        raise Unrecognised(f"the source of {code.co_qualname} cannot be read")
    indent = lines[first - 1].removesuffix(lines[first - 1].lstrip())
    while end < len(lines) and lines[end].startswith((f"{indent} ", "\n")):
        end += 1
    return lines[first - 1 : end]


def _compile(definition: str, like: CodeType) -> CodeType:
    """Compile the text of a `def` in surroundings where its names mean what they do in `like`."""
    header = ""
    if definition.startswith(" "):
        scope = like.co_qualname.split(".")[-2:-1]
        in_class = scope and scope[0].isidentifier()  # a method's `__private` names depend on its class
        name = scope[0] if in_class else like.co_name
        header = f"def enclosing({', '.join(like.co_freevars)}):\n"
        header += " pass\n" if name in like.co_freevars else f" global {name}\n"
        header += f" class {name}:\n" if in_class else " if True:\n"
    source = header + "\n" * (like.co_firstlineno - 1 - header.count("\n")) + definition
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        compiled = compile(source, like.co_filename, "exec", flags, dont_inherit=True)
        code = next(code for code in code_tree(compiled) if code.co_name == like.co_name)
    except (SyntaxError, StopIteration):
        raise Unrecognised(f"the source of {like.co_qualname} is not what was imported") from None
    if code.co_freevars != like.co_freevars:
        raise Unrecognised(f"{like.co_qualname} closes over {like.co_freevars}, not {code.co_freevars}")
    return code.replace(co_qualname=like.co_qualname, co_flags=like.co_flags)
