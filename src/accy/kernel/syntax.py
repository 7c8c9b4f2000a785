"""Reads a decorated function's source into statements that the front end can run one at a time.

Python itself evaluates every expression and simple statement. Only what cannot be overloaded is taken
over: `and`, `or`, `not`, chained comparisons and `a if c else b` become calls, and compound statements
keep their structure.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import re
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import TypeVar

from accy.base.errors import KernelError
from accy.base.location import Location

T = TypeVar("T")

ITEM = "<item>"
"""The name from which a `for` statement's target is assigned."""

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Pass, ast.Assert, ast.Raise)


@dataclass(frozen=True)
class Statement:
    kind: type[ast.stmt]
    location: Location
    code: CodeType | None = None
    """The statement itself if it is simple, or else its condition, iterable or returned value."""
    target: CodeType | None = None
    body: tuple[Statement, ...] = ()
    otherwise: tuple[Statement, ...] = ()
    assigns: tuple[str, ...] = ()
    jumps: frozenset[type[ast.stmt]] = frozenset()
    """Which of break, continue and return lead out of `body` and `otherwise`."""


def _per_definition(function: Callable[[CodeType], T]) -> Callable[[CodeType], T]:
    """Caches by code and file: code objects are equal whatever file they are from."""
    cached = functools.cache(lambda code, _: function(code))
    return lambda code: cached(code, code.co_filename)


@_per_definition
def file_of(code: CodeType) -> list[str]:
    """The lines of the file, notebook cell or `python -c` command that a definition is in.

    Decorators ask for them at once, so a file that is edited later does not change what runs.
    """
    if code.co_filename != "<string>":
        linecache.checkcache(code.co_filename)
        return linecache.getlines(code.co_filename)
    texts = [text for flag, text in itertools.pairwise(sys.orig_argv) if re.fullmatch(r"-\w*c", flag)]
    if texts and _holds(compile(texts[0], "", "exec", dont_inherit=True), code):
        return texts[0].splitlines(True)
    return []


@_per_definition
def source(code: CodeType) -> list[str] | None:
    """The lines of a definition."""
    lines = file_of(code)
    return inspect.getblock(lines[code.co_firstlineno - 1 :]) if len(lines) >= code.co_firstlineno else None


def _holds(outer: CodeType, code: CodeType) -> bool:
    return outer == code or any(_holds(x, code) for x in outer.co_consts if isinstance(x, CodeType))


@_per_definition
def parse(code: CodeType) -> tuple[Statement, ...]:
    lines, first = source(code), code.co_firstlineno
    location = Location(code.co_filename, first)
    if code.co_name == "<lambda>":
        raise KernelError("a kernel or helper must be written with def", location)
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        raise KernelError("a kernel or helper cannot yield or be async; see k.loop", location)
    if not lines or not re.search(rf"def\s+{code.co_name}\b", "".join(lines)):
        raise KernelError(
            f"a kernel is read from source, and that of {code.co_name} is missing; define it in a file, a "
            "notebook or `python -c`, or put the text that `exec` runs in `linecache`",
            location,
        )
    # The wrapper keeps the columns of an indented definition, which tracebacks underline.
    indented = textwrap.dedent(lines[0]) != lines[0]
    tree = ast.parse("if 1:\n" * indented + "".join(lines))
    ast.increment_lineno(tree, first - 1 - indented)
    function = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return _block([_Overloads(code.co_filename).visit(node) for node in function.body], code)


def _block(nodes: list[ast.stmt], code: CodeType) -> tuple[Statement, ...]:
    return tuple(_statement(node, code) for node in nodes)


def _statement(node: ast.stmt, code: CodeType) -> Statement:
    kind, location = type(node), Location(code.co_filename, node.lineno)

    def compiled(part: ast.expr | ast.stmt) -> CodeType:
        ast.fix_missing_locations(part)
        if isinstance(part, ast.expr):
            return compile(ast.Expression(part), code.co_filename, "eval").replace(co_name=code.co_name)
        return compile(ast.Module([part], []), code.co_filename, "exec").replace(co_name=code.co_name)

    match node:
        case ast.Break() | ast.Continue() | ast.Return(value=None):
            return Statement(kind, location)
        case ast.Return(value=ast.expr() as value):
            return Statement(kind, location, compiled(value))
        case ast.FunctionDef():
            return Statement(
                kind, location, compiled(node), body=_block(node.body, code), assigns=(node.name,)
            )
        case ast.If() | ast.For(orelse=[]) | ast.While(orelse=[]):
            body, otherwise = _block(node.body, code), _block(node.orelse, code)
            target, head = None, node.iter if isinstance(node, ast.For) else node.test
            if isinstance(node, ast.For):
                assignment = ast.Assign([node.target], ast.Name(ITEM, ast.Load()))
                target = compiled(ast.copy_location(assignment, node.target))
            names = (name for inner in body + otherwise for name in inner.assigns)
            targets = _stored(node.target) if isinstance(node, ast.For) else ()
            assigns = tuple(dict.fromkeys([*targets, *_stored(head), *names]))
            jumps = frozenset().union(*map(_jumps_out, body + otherwise))
            return Statement(kind, location, compiled(head), target, body, otherwise, assigns, jumps)
    if isinstance(node, _SIMPLE):
        return Statement(kind, location, compiled(node), assigns=_stored(node))
    raise KernelError(f"a kernel cannot hold this statement: {ast.unparse(node).splitlines()[0]}", location)


def _stored(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Name):
        return (node.id,) if isinstance(node.ctx, ast.Store) else ()
    inner = () if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node)
    return tuple(name for child in inner for name in _stored(child))


def _jumps_out(statement: Statement) -> frozenset[type[ast.stmt]]:
    if statement.kind in (ast.Break, ast.Continue, ast.Return):
        return frozenset({statement.kind})
    return statement.jumps if statement.kind is ast.If else statement.jumps & {ast.Return}


def _lambda(body: ast.expr, *parameters: str) -> ast.expr:
    arguments = ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, [])
    return ast.copy_location(ast.Lambda(arguments, body), body)


class _Overloads(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self.file = file

    def _call(self, node: ast.expr, name: str, *arguments: ast.expr) -> ast.expr:
        return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), list(arguments), []), node)

    def _later(self, node: ast.expr) -> ast.expr:
        if _stored(node):
            message = "`:=` cannot be in a part of an expression that may be skipped; use an `if` statement"
            raise KernelError(message, Location(self.file, node.lineno))
        return _lambda(node)

    def _listed(self, node: ast.expr) -> ast.expr:
        """An iterable whose items Python collects, so that a `range` in it cannot be a run-time loop."""
        if isinstance(node, ast.GeneratorExp):
            return ast.copy_location(ast.ListComp(node.elt, node.generators), node)
        return self._call(node, "<listed>", node)

    def visit_While(self, node: ast.While) -> ast.AST:
        """A test that assigns a name moves into the body, where such names are carried."""
        if _stored(node.test):
            leave = ast.If(
                node.test, [ast.copy_location(ast.Pass(), node)], [ast.copy_location(ast.Break(), node)]
            )
            node.test, node.body = (
                ast.copy_location(ast.Constant(True), node),
                [ast.copy_location(leave, node), *node.body],
            )
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if isinstance(node.targets[0], ast.Tuple | ast.List):
            node.value = self._listed(node.value)
        return self.generic_visit(node)

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        if isinstance(node.ctx, ast.Load):
            node.value = self._listed(node.value)
        return self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        first, *rest = node.values
        second = rest[0] if len(rest) == 1 else ast.copy_location(ast.BoolOp(node.op, rest), node)
        name = "<and>" if isinstance(node.op, ast.And) else "<or>"
        return self._call(node, name, self.visit(first), self._later(self.visit(second)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return self._call(node, "<not>", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        arms = (self._later(self.visit(arm)) for arm in (node.body, node.orelse))
        return self._call(node, "<if>", self.visit(node.test), *arms)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("int" | "float" | "bool") as name, [_, *_]):
                name.id = f"<{name.id}>"
            case ast.Call(ast.Name("list" | "tuple" | "set" | "dict" | "sorted"), [items]):
                node.args = [self._listed(items)]
        return self.generic_visit(node)

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        """Each `if` clause becomes a loop that runs once or not at all."""
        self.generic_visit(node)
        clauses, node.generators = node.generators, []
        for clause in clauses:
            node.generators.append(ast.comprehension(clause.target, clause.iter, [], 0))
            for test in clause.ifs:
                node.generators.append(
                    ast.comprehension(ast.Name(ITEM, ast.Store()), self._call(test, "<when>", test), [], 0)
                )
        return node

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp) -> ast.AST:
        for clause in node.generators:
            clause.iter = self._call(clause.iter, "<listed>", clause.iter)
        return self.generic_visit(node)

    visit_SetComp = visit_DictComp = visit_ListComp

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`a < b < c` is `(lambda a, b: a < b and b < c)(a, b)`, which evaluates `b` once."""
        if len(node.ops) == 1:
            return self.generic_visit(node)
        a, b = (ast.Name(name, ast.Load()) for name in ("<a>", "<b>"))
        links = ast.Compare(a, node.ops[:1], [b]), ast.Compare(b, node.ops[1:], node.comparators[1:])
        both = ast.BoolOp(ast.And(), [ast.copy_location(link, node) for link in links])
        function = _lambda(ast.copy_location(both, node), a.id, b.id)
        return self.visit(ast.copy_location(ast.Call(function, [node.left, node.comparators[0]], []), node))
