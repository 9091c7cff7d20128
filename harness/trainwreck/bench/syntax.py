"""A Python file without its comments, docstrings and layout, in a form that is the same on every Python.

`ast.dump` will not do: its fields, and which of them it prints, change with each release.
"""

import ast
from itertools import groupby

_SPELLING = {"kind", "type_comment"}  # the `u` before a string, and a comment


def syntax_of(node: object) -> object:
    """Nested lists and dictionaries of strings."""
    match node:
        case ast.Constant(value=value):
            return ascii(value)
        case ast.JoinedStr(values=parts):
            return {"JoinedStr": _joined(parts)}
        case ast.AST():
            fields = {
                name: syntax_of(value) for name, value in ast.iter_fields(node) if name not in _SPELLING
            }
            # A field that a later Python adds is empty in code that does not use it.
            return {type(node).__name__: {name: value for name, value in fields.items() if value}}
        case list():
            return [syntax_of(item) for item in node if not _does_nothing(item)]
    return None if node is None else str(node)


def _does_nothing(node: object) -> bool:
    match node:
        case ast.Pass() | ast.Expr(value=ast.Constant(value=str())):
            return True
    return False


def _joined(parts: list[ast.expr]) -> list[object]:
    """Releases of Python cut an f-string's text at different places, and some leave empty pieces."""
    joined: list[object] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, ast.Constant)):
        if not is_text:
            joined += map(syntax_of, group)
        elif text := "".join(map(ast.literal_eval, group)):
            joined.append(text)
    return joined
