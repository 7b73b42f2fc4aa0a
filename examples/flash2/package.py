"""Finds the unpacked source distribution of flash-attn. It is never written to."""

import os
from email.parser import HeaderParser
from pathlib import Path

from fa4opt.core.errors import RunFailed

VARIABLE, TESTED = "FLASH_ATTN_SOURCE", "2.8.3.post2"
HOME = "csrc/flash_attn/src"
# The forward kernel and all that it includes, apart from CUTLASS.
HEADERS = (
    *("flash_fwd_kernel.h", "kernel_traits.h", "softmax.h", "mask.h", "utils.h", "block_info.h"),
    *("dropout.h", "rotary.h", "namespace_config.h", "philox.cuh", "philox_unpack.cuh"),
)


def root() -> Path:
    folder = Path(os.environ.get(VARIABLE, "")).expanduser().absolute()
    if not (folder / "PKG-INFO").is_file() or not (folder / HOME).is_dir():
        raise RunFailed(
            f"set {VARIABLE} to the unpacked source distribution of flash-attn {TESTED}. "
            "docs/guides/own-kernel.md has the commands that fetch it."
        )
    return folder


def version() -> str:
    """It stands for the distribution's copy of CUTLASS in the cache key."""
    return str(HeaderParser().parsestr((root() / "PKG-INFO").read_text("utf-8"))["Version"])


def header(name: str) -> Path:
    """A patched kernel has its own copies of the headers, beside this file."""
    copy = Path(__file__).with_name(name)
    return copy if copy.exists() else root() / HOME / name
