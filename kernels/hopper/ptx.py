"""`from ..hopper import ptx` is a public name for the library's single instructions."""

from ..lib.ptx import *  # noqa: F403
