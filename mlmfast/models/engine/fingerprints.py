"""A function's fingerprint: a hash of its syntax, whatever its layout, comments, annotations and error messages."""

import ast
import functools
import hashlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_UNREAD_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")
_DOCUMENTING_DECORATORS = ("auto_docstring", "override")


class Reading(NamedTuple):
    fingerprint: str
    names: tuple[tuple[str, ...], ...]  # each dotted name that its body reads, such as ("self", "dense")


@functools.cache
def read(code: CodeType, filename: str) -> Reading | None:
    """None if its source cannot be had. Two code objects from different files may be equal, hence `filename`."""
    try:
        source = inspect.getsource(code)
        # Taking the indentation off would also change the strings that span lines.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    function = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    if function is None or function.name != code.co_name:
        return None
    _Essentials().visit(function)
    names = dict.fromkeys(name for statement in function.body for name in _dotted_names(statement))
    return Reading(hashlib.sha256(_spelled(function).encode()).hexdigest()[:12], tuple(names))


class _Essentials(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        names = [decorator.func if isinstance(decorator, ast.Call) else decorator for decorator in node.decorator_list]
        node.decorator_list = [name for name in names if ast.unparse(name) not in _DOCUMENTING_DECORATORS]
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)  # a docstring

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and self.generic_visit(ast.Assign([node.target], node.value))

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise(None, None)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        """Some versions of Python put empty strings between the parts."""
        node.values = [part for part in node.values if not (isinstance(part, ast.Constant) and part.value == "")]
        return self.generic_visit(node)


def _spelled(node: Any) -> str:
    """Unlike `ast.dump`, the same in every version of Python."""
    if isinstance(node, list):
        return f"[{','.join(map(_spelled, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = sorted((name, value) for name, value in ast.iter_fields(node) if name not in _UNREAD_FIELDS)
    spelled = (f"{name}={_spelled(value)}" for name, value in fields if value is not None and value != [])
    return f"{type(node).__name__}({','.join(spelled)})"


def _dotted_names(node: ast.AST) -> Iterator[tuple[str, ...]]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes, node = [node.attr, *attributes], node.value
    if isinstance(node, ast.Name):
        yield node.id, *attributes
    else:
        for child in ast.iter_child_nodes(node):
            yield from _dotted_names(child)
