"""Which files an output that the user names may replace."""

import re
from collections.abc import Sequence
from pathlib import Path

from fa4opt.core.errors import BadInput
from fa4opt.core.paths import LEDGER, MANIFEST, MIX, PATCHES, SETTINGS, ideas_folder, tuned_file
from fa4opt.core.records import require_writable

TRACE, JSON, RECORDING = "a trace", "JSON records", "a recording of batches"
# How each kind of stored data begins. Ledgers, pools, tuned configs and ideas are all JSON.
_STARTS = {
    TRACE: rb"PK\x03\x04",
    JSON: rb'(\xef\xbb\xbf)?\s*\{\s*"',
    RECORDING: rb"shape,calls\b",
}


def require_outputs(
    *paths: Path | None, kind: str | None = None, inputs: Sequence[Path | None] = ()
) -> None:
    """Refuse, before the work is done, any output that cannot be written or would destroy data.

    An output may replace stored data of its own `kind` alone, and never one of the command's
    `inputs` or another of its outputs.
    """
    named = [path for path in paths if path]
    for number, path in enumerate(named):
        require_writable(path)
        real = path.resolve()
        if real in (other.resolve() for other in named[:number]):
            raise BadInput(f"{path} is named for two exports")
        if real in (each.resolve() for each in inputs if each):
            raise BadInput(f"{path} is this command's input, and would be overwritten")
        if owner := _owner(real):
            raise BadInput(f"{path} is {owner}, and would be overwritten; name another file")
        if (held := _content(real)) not in (None, kind):
            raise BadInput(f"{path} holds {held}, which would be overwritten; name another file")


def _owner(path: Path) -> str | None:
    """Some names are taken even while their files are empty or missing, or could be anyone's."""
    if path.name in (SETTINGS, LEDGER, MIX) and _is_run(path.parent):
        return "the run's own record"
    if path == tuned_file().resolve() and not path.is_char_device():
        return "the file of your tuned configs"
    if not path.exists():
        return None
    if path.parent.name == PATCHES and _is_run(path.parent.parent):
        return "one of the run's patches"
    if path.parent == ideas_folder().resolve():
        return "a remembered idea"
    if path.name.startswith("kernel.") and (path.parent / MANIFEST).exists():
        return "part of a build"
    return None


def _is_run(folder: Path) -> bool:
    return (folder / SETTINGS).exists() or (folder / LEDGER).exists()


def _content(path: Path) -> str | None:
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise BadInput(f"cannot tell what {path} holds: {error.strerror}") from None
    return next((kind for kind, pattern in _STARTS.items() if re.match(pattern, start)), None)
