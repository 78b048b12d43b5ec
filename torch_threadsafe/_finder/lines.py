"""What each line of a file may read and write, as far as a name and its attributes and items say."""

import ast
import collections
import enum
import functools
import linecache
from typing import Any, NamedTuple


class Step(NamedTuple):
    is_item: bool
    key: Any
    """A constant, a `Path` that leads to it, or `ANY`."""


class Path(NamedTuple):
    name: str
    steps: tuple[Step, ...] = ()


class Kind(enum.Enum):
    READ = enum.auto()
    ALIAS = enum.auto()  # It only gets another name, so what is in it is not read.
    STORE = enum.auto()  # or delete
    CALL = enum.auto()  # of one of its methods, or of an in-place function on it


class Use(NamedTuple):
    path: Path
    kind: Kind
    method: str = ""


ANY: Any = type("Any", (), {})()
_BY_NAME = {"getattr": Kind.READ, "hasattr": Kind.ALIAS, "setattr": Kind.STORE, "delattr": Kind.STORE}


@functools.cache
def uses_in(file: str) -> dict[tuple[str, int], list[Use]]:
    """By the name of the code object, and the line. Empty if there is no source."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return {}
    except SystemError:  # Python 3.11's parser, if a finalizer lets another parse begin meanwhile
        return uses_in(file)
    reader = _Reader()
    reader.visit(tree)
    return dict(reader.uses)


class _Reader(ast.NodeVisitor):
    def __init__(self) -> None:
        self.uses: dict[tuple[str, int], list[Use]] = collections.defaultdict(list)
        self._scopes, self._class = ["<module>"], ""

    def _use(self, node: ast.expr, kind: Kind, method: str = "", step: Step | None = None) -> None:
        if (path := self._path(node)) is not None:
            use = Use(path._replace(steps=(*path.steps, step)) if step else path, kind, method)
            for scope in self._scopes:
                self.uses[scope, node.lineno].append(use)

    def _path(self, node: ast.expr) -> Path | None:
        """Whatever else is in `node` is visited."""
        if isinstance(node, ast.Name):
            return Path(node.id)
        if isinstance(node, ast.Attribute):
            is_private = node.attr.startswith("__") and not node.attr.endswith("__")
            step = Step(False, f"_{self._class}{node.attr}" if is_private else node.attr)
        elif isinstance(node, ast.Subscript):
            step = Step(True, self._key(node.slice))
        else:
            self.visit(node)
            return None
        path = self._path(node.value)
        return path and path._replace(steps=(*path.steps, step))

    def _key(self, node: ast.expr) -> Any:
        return node.value if isinstance(node, ast.Constant) else self._path(node) or ANY

    def _within(self, scopes: list[str], nodes: list[Any]) -> None:
        outer, self._scopes = self._scopes, scopes
        for node in nodes:
            self.visit(node)
        self._scopes = outer

    def visit(self, node: ast.AST) -> None:
        match node:
            case ast.Name() | ast.Attribute() | ast.Subscript():
                self._use(node, Kind.READ if isinstance(node.ctx, ast.Load) else Kind.STORE)
            case ast.Call(ast.Name(function), [owner, name, *rest]) if function in _BY_NAME:
                self._use(owner, _BY_NAME[function], step=Step(False, self._key(name)))
                self._within(self._scopes, rest)
            case ast.Call(function, arguments, keywords):
                if isinstance(function, ast.Attribute):
                    self._use(function.value, Kind.CALL, function.attr)
                    if arguments and function.attr.endswith("_") and "init" in ast.unparse(function.value):
                        self._use(arguments[0], Kind.CALL, function.attr)
                else:
                    self._use(function, Kind.CALL, getattr(function, "id", ""))
                for output in [each.value for each in keywords if each.arg == "out"]:
                    self._use(output, Kind.CALL, "copy_")
                self._within(self._scopes, [*arguments, *keywords])
            case ast.AugAssign(target, _, value):
                self._use(target, Kind.CALL, "+=")
                self._within(self._scopes, [target, value])
            case ast.Assign(targets, ast.Name() | ast.Attribute() as value):
                self._use(value, Kind.ALIAS)
                self._within(self._scopes, targets)
            case ast.With(items, body):  # A body on the same line would be seen before its lock is taken.
                self._within(self._scopes, [*items, *(each for each in body if each.lineno > node.lineno)])
            case ast.FunctionDef(name, body=body) | ast.AsyncFunctionDef(name, body=body):
                self._within([name], body)
            case ast.Lambda(body=expression):
                self._within(["<lambda>"], [expression])
            case ast.ClassDef(name, body=body):
                outer, self._class = self._class, name.lstrip("_")
                self._within([name], body)
                self._class = outer
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                own = f"<{type(node).__name__.lower().replace('generatorexp', 'genexpr')}>"
                self._within([*self._scopes, own], list(ast.iter_child_nodes(node)))
            case _:
                self.generic_visit(node)
