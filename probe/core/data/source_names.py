"""Finds the names of a loss's terms in the program's source, at the additions that join them."""

import ast
import linecache
import os
import re
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import NamedTuple

_TERM_NAME = re.compile(r"loss|kl|penal|entropy|reg|nll|aux|term", re.IGNORECASE)
_FACTOR_NAME = re.compile(r"coef|weight|lambda|alpha|beta|scale|factor|^(self|torch|F|args|config|cfg)$", re.IGNORECASE)


class Place(NamedTuple):
    """The position of an addition in the program's source."""

    file: str
    line: int
    instruction: tuple[CodeType, int] | None

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@lru_cache(256)
def operand_name(place: Place, side: int) -> str | None:
    """Return the likeliest identifier in the left or right operand, or None if the source shows no such sum."""
    sums = [node for node in _sums_in(place.file) if node.lineno <= place.line <= (node.end_lineno or 0)]
    if place.instruction is not None and hasattr(code := place.instruction[0], "co_positions"):  # from Python 3.11
        span = next(islice(code.co_positions(), place.instruction[1] // 2, None))
        sums = [node for node in sums if (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset) == span]
    if len(sums) != 1:
        return None
    addition = sums[0]
    operand = (
        (addition.left, addition.right)[side]
        if isinstance(addition, ast.BinOp)
        else (addition.target, addition.value)[side]
    )
    methods = {id(node.func) for node in ast.walk(operand) if isinstance(node, ast.Call)}
    words = [(id(node) in methods, word) for node in ast.walk(operand) if (word := _identifier(node))]
    words = [(is_method, word) for is_method, word in words if not _FACTOR_NAME.search(word)]
    return min(words, key=lambda pair: (not _TERM_NAME.search(pair[1]), pair[0]), default=(False, None))[1]


def _identifier(node: ast.AST) -> str | None:
    """Return a node's variable or attribute name, or its string if that looks like a loss term's name, or None."""
    if isinstance(node, ast.Constant):
        return (
            node.value
            if isinstance(node.value, str) and _TERM_NAME.search(node.value) and node.value.isidentifier()
            else None
        )
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


@lru_cache(16)
def _sums_in(file: str) -> list[ast.BinOp | ast.AugAssign]:
    """Return the syntax nodes of all additions and subtractions in a source file."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has changed since, or is a notebook's cell
        return []
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Add | ast.Sub)
    ]
