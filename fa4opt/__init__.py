"""Trace, tune and verify a FlashAttention-4 forward kernel."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fa4opt.huggingface.registration import register_transformers
    from fa4opt.runtime.attention import attention
    from fa4opt.trace.file import load_trace

__version__ = "0.2.0"
__all__ = ["__version__", "attention", "load_trace", "register_transformers"]

_HOMES = {
    "attention": "fa4opt.runtime.attention",
    "load_trace": "fa4opt.trace.file",
    "register_transformers": "fa4opt.huggingface.registration",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'fa4opt' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]
