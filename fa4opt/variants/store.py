"""Finds a variant by the name that a workload's key gives it.

A name is its program's digest. One that came from a file is followed by a dot and a digest of the
values that it captured, and is kept in the cache, where workers find it.
"""

from functools import cache
from pathlib import Path

from fa4opt.core.errors import BadInput
from fa4opt.core.paths import cache_folder
from fa4opt.variants.program import Program, read_program

NAME = r"[0-9a-f]{12}(?:\.[0-9a-f]{8})?"
PROGRAM, VALUES = "program.json", "values.pt"

_traced: dict[str, Program] = {}


@cache
def name_of(program: Program) -> str:
    """From now on, this process finds the program by that name."""
    _traced[program.name] = program
    return program.name


def program_name(name: str) -> str:
    return name.partition(".")[0]


def folder_of(name: str) -> Path:
    return cache_folder() / "variants" / name


def stored_file(name: str, file: str) -> Path:
    if not (path := folder_of(name) / file).is_file():
        raise BadInput(f"the variant {name} is not in the cache. Give its file with --variant.")
    return path


def program_named(name: str) -> Program:
    if (known := _traced.get(program_name(name))) is None:
        known = _traced[program_name(name)] = read_program(stored_file(name, PROGRAM).read_text())
    return known
