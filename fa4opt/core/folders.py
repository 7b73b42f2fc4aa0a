"""Imports a folder of a kernel's code as a package."""

import hashlib
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from fa4opt.core.paths import bundled

PARENT = "fa4opt_kernels"
COPIES_MARK = ".fa4opt-copies"  # in a copy of `kernels/`, with patches or as of another commit


def siblings_of(folder: Path) -> Path:
    """Where `from ..lib import ptx` looks: beside a copy, and else among the bundled kernels."""
    return folder.parent if (folder.parent / COPIES_MARK).exists() else bundled("kernels")


def import_from(folder: Path, module: str) -> ModuleType:
    """Import `folder/module.py`. Each set of siblings has a private parent package, so that copies
    of a kernel and of all that it imports can coexist."""
    siblings = siblings_of(folder)
    parent = PARENT if siblings == bundled("kernels") else PARENT + _private_name(siblings)
    name = f"{parent}.{folder.name if folder.parent == siblings else _private_name(folder)}"
    _add_package(parent, siblings)
    _add_package(name, folder)
    return import_module(f"{name}.{module}")


def _private_name(folder: Path) -> str:
    return f"_{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"


def _add_package(name: str, folder: Path) -> None:
    package = ModuleSpec(name, None, is_package=True)
    package.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(name, module_from_spec(package))
