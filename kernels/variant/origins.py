"""Makes a binary's line table say which node of the user's program each instruction is for."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from fa4opt.variants.program import NODES_FILE, Node, read_program, walk
from fa4opt.variants.slopes import slope

from .rewrites import in_log2, simplified


def _call(make: Callable[[], Any]) -> Any:
    return make()


@cache
def callers(program_text: str) -> dict[Node, Callable[..., Any]]:
    """For each node that follows from the program, a function that calls its argument. It seems to
    stand in `NODES_FILE`, on the line that has the number of the first node that needs it."""
    found: dict[Node, Callable[..., Any]] = {}
    for number, each in enumerate(read_program(program_text).nodes, 1):
        code = _call.__code__.replace(co_filename=NODES_FILE, co_firstlineno=number - 1)
        forms = (in_log2(each), simplified(slope(each))) if each.kind == "float" else ()
        for made in walk(simplified(each), *forms) if each.args else ():
            found.setdefault(made, FunctionType(code, {}))
    return found
