"""Rewrites a case's `train` function for one arm, as if the others had never been written."""

import ast
from typing import Any

_ONLY_LITERALS = (
    ast.Constant,
    ast.Tuple,
    ast.List,
    ast.Set,
    ast.Compare,
    ast.cmpop,
    ast.UnaryOp,
    ast.Not,
    ast.Load,
)


class OneArm(ast.NodeTransformer):
    """Puts values in place of `args.arm` and its like, and decides each condition that then has only literals."""

    def __init__(self, parameter: str, values: dict[str, Any]) -> None:
        self.parameter, self.values = parameter, values

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id == self.parameter and node.attr in self.values:
            return ast.Constant(self.values[node.attr])
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare | ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if all(isinstance(part, _ONLY_LITERALS) for part in ast.walk(node)):
            return ast.Constant(eval(ast.unparse(node)))
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return self.visit_Compare(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        while len(node.values) > 1 and isinstance(first := node.values[0], ast.Constant):
            if bool(first.value) == isinstance(node.op, ast.Or):
                return first
            del node.values[0]
        return node if len(node.values) > 1 else node.values[0]

    def visit_IfExp(self, node: ast.IfExp | ast.If) -> Any:
        self.generic_visit(node)
        if isinstance(node.test, ast.Constant):
            return node.body if node.test.value else node.orelse
        return node

    def visit_If(self, node: ast.If) -> Any:
        return self.visit_IfExp(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """`**({"packing": True} if ... else {})` leaves a plain keyword, or nothing."""
        self.generic_visit(node)
        node.keywords = [plain for keyword in node.keywords for plain in _spelled_out(keyword)]
        return node


def _spelled_out(keyword: ast.keyword) -> list[ast.keyword]:
    given = keyword.value
    if keyword.arg or not isinstance(given, ast.Dict):
        return [keyword]
    names = [str(key.value) for key in given.keys if isinstance(key, ast.Constant)]
    return list(map(ast.keyword, names, given.values)) if len(names) == len(given.keys) else [keyword]
