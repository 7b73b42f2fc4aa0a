"""Finds the installed package, and imports its modules with edits. It is never written to."""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from fa4opt.core.errors import RunFailed

DISTRIBUTION = "flash-attn-4"
TESTED = ("4.0.0b43",)
HOME = "flash_attn/cute"
# The two forward kernels and all that they import.
MODULES = (
    *("flash_fwd_sm90", "flash_fwd_sm100", "flash_fwd", "softmax", "mask", "tile_scheduler"),
    *("config", "pipeline", "named_barrier", "pack_gqa", "block_info", "seqlen_info", "paged_kv"),
    *("ampere_helpers", "blackwell_helpers", "mma_sm100_desc", "block_sparse_utils"),
    *("block_sparsity", "compat", "copy_utils", "cute_dsl_utils", "fa_logging", "fast_math"),
    *("tensormap_utils", "utils"),
)
FILES = tuple(f"{name}.py" for name in MODULES)

_HERE = Path(__file__).parent
_INSTALL = f"Run pip install '{DISTRIBUTION}=={TESTED[-1]}'."


@cache
def installed() -> tuple[str, Path]:
    """The package's version and its folder of source."""
    try:
        found = distribution(DISTRIBUTION)
    except PackageNotFoundError:
        raise RunFailed(
            f"the upstream kernel needs {DISTRIBUTION}, which is not installed. {_INSTALL}"
        ) from None
    if found.version not in TESTED:
        raise RunFailed(
            f"the upstream kernel is tested with {DISTRIBUTION} {', '.join(TESTED)}, and "
            f"{found.version} is installed. It relies on that version's internals. {_INSTALL}"
        )
    folder = Path(str(found.locate_file(HOME)))
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise RunFailed(f"{DISTRIBUTION} is installed, but {folder} lacks {missing[0]}. {_INSTALL}")
    return found.version, folder


def source(name: str, kernel: Path = _HERE) -> Path:
    """One of upstream's files: the copy in a patched kernel's folder, else the installed."""
    return kernel / name if (kernel / name).exists() else installed()[1] / name


@cache
def policy() -> Any:
    """Upstream's config.py. By itself it imports neither the DSL nor torch; its package does."""
    found = spec_from_file_location(f"{__package__}.upstream_config", source("config.py"))
    assert found and found.loader
    module = sys.modules[found.name] = module_from_spec(found)
    found.loader.exec_module(module)
    return module


@contextmanager
def importable(edited: Mapping[str, str], kernel: Path) -> Iterator[None]:
    """While this lasts, `flash_attn.cute.*` imports afresh, with these files' text replaced."""
    outside = _take_modules()
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        for name, text in edited.items():
            Path(folder, name).write_text(text)
        # Bare packages, since upstream's __init__ imports every kernel that it has.
        places = {"flash_attn": [], "flash_attn.cute": [folder, kernel, installed()[1]]}
        for name, paths in places.items():
            package = ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [*map(str, paths)]
            sys.modules[name] = module_from_spec(package)
        vars(sys.modules["flash_attn"])["cute"] = sys.modules["flash_attn.cute"]
        try:
            yield
        finally:
            _take_modules()
            sys.modules.update(outside)


def _take_modules() -> dict[str, Any]:
    names = [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]
    return {name: sys.modules.pop(name) for name in names}
