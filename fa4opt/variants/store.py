"""Finds a variant by the name that a workload's key gives it.

A name is its program's digest. One that came from a file is followed by a dot and a digest of that
file's values. The cache keeps a copy of the file, where workers find it.
"""

from functools import cache
from pathlib import Path

from fa4opt.core.errors import BadInput
from fa4opt.core.paths import cache_folder
from fa4opt.core.records import Stored
from fa4opt.variants.program import Origin, Program, read_program

NAME = r"[0-9a-f]{12}(?:\.[0-9a-f]{8})?"

_traced: dict[str, Program] = {}


class VariantFile(Stored):
    noun = "variant"

    path: Path
    source: str
    program: str
    origins: tuple[Origin | None, ...]  # of each node of the program


@cache
def name_of(program: Program) -> str:
    """From now on, this process finds the program by that name."""
    _traced[program.name] = program
    return program.name


def program_name(name: str) -> str:
    return name.partition(".")[0]


def functions_name(name: str) -> str:
    """The same for a call with a block mask as for one with only its functions."""
    known = _traced.get(program_name(name))
    return _without_blocks(known) if known else program_name(name)


@cache
def _without_blocks(program: Program) -> str:
    return Program(program.score, program.mask).name


def place_of(name: str) -> Path:
    return cache_folder() / "variants" / f"{name}.json"


def has_file(name: str) -> bool:
    return "." in name and place_of(name).is_file()


def file_of(name: str) -> VariantFile:
    if not has_file(name):
        raise BadInput(f"the variant {name} is not in the cache. Give its file with --variant.")
    return VariantFile.read(place_of(name))


def program_named(name: str) -> Program:
    if (known := _traced.get(program_name(name))) is None:
        known = _traced[program_name(name)] = read_program(file_of(name).program)
    return known
