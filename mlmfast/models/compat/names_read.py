"""The names that a function's body reads, which lead to the code that it calls."""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

DottedName = tuple[str, ...]  # such as ("self", "dense")


@functools.cache
def names_read(code: CodeType, filename: str) -> tuple[DottedName, ...]:
    """Two code objects from different files may be equal, hence `filename`."""
    function = _syntax_of(code)
    if function is None:  # Without the source, any name may be a global or a method.
        return tuple(dotted for name in code.co_names for dotted in ((name,), ("self", name)))
    return tuple(dict.fromkeys(name for statement in function.body for name in _dotted_names(statement)))


def _syntax_of(code: CodeType) -> ast.FunctionDef | None:
    try:
        source = inspect.getsource(code)
        # Taking the indentation off would also change the strings that span lines.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    function = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    return function if function is not None and function.name == code.co_name else None


def _dotted_names(node: ast.AST) -> Iterator[DottedName]:
    if isinstance(node, ast.Raise):  # What builds an error changes no result.
        return
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes, node = [node.attr, *attributes], node.value
    if isinstance(node, ast.Name):
        yield node.id, *attributes
    else:
        for child in ast.iter_child_nodes(node):
            yield from _dotted_names(child)
