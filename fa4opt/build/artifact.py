"""One entry of the build cache: a folder with `kernel.so`, `kernel.cubin` and `artifact.json`.

Code with no host side has `signature.json` in place of `kernel.so`. A plain Python function
has only `function.json`, which holds its knobs and a digest of its source.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from fa4opt.build.toolchain import TOOLCHAIN, host_cpu
from fa4opt.core.backends import CUTE, Backend
from fa4opt.core.paths import MANIFEST
from fa4opt.core.records import Record, Stored
from fa4opt.knobs import Value
from fa4opt.spec import MAIN, Labels, Launch

RECIPE = 2  # raise this when a change to compiling or linking makes old entries unusable
ENTRY_POINT = "launch"
LIBRARY, CUBIN = "kernel.so", "kernel.cubin"
SIGNATURE = "signature.json"
FUNCTION = "function.json"
LOADED = (CUBIN, LIBRARY, SIGNATURE, FUNCTION)  # with the manifest, all that an entry may hold


class Manifest(Stored):
    noun = "build cache entry"

    arch: str
    toolchain: str
    parameters: dict[str, Value]
    code_sha256: str  # of the device instructions alone
    host_sha256: str
    registers: int  # a thread, at launch
    spill_bytes: int
    labels: Labels | None = None
    stage: str = MAIN
    files: dict[str, str] = {}  # the SHA-256 of each file that is loaded, by name


class Artifact(Record):
    """What was built for one stage. That of the main stage carries the call's others."""

    folder: Path
    manifest: Manifest
    others: dict[str, "Artifact"] = {}

    @property
    def stages(self) -> dict[str, "Artifact"]:
        return {MAIN: self} | self.others

    @property
    def library(self) -> Path:
        """What `load_function` takes."""
        others = (self.folder / name for name in (SIGNATURE, FUNCTION))
        return next(filter(Path.exists, others), self.folder / LIBRARY)

    @property
    def cubin(self) -> Path:
        return self.folder / CUBIN

    def identity(self, launch: Launch) -> str:
        """Equal for two variants exactly when they run the same code in the same way."""
        made, how = self.manifest, launch.model_dump(exclude={"others"})
        own = _digest(made.code_sha256, made.host_sha256, how)
        others = {name: each.identity(launch.others[name]) for name, each in self.others.items()}
        return _digest(own, others) if others else own


def labels_beside(cubin: Path) -> Labels | None:
    """The names for a cubin that lies in a cache entry."""
    manifest = cubin.with_name(MANIFEST)
    return Manifest.read(manifest).labels if cubin.name == CUBIN and manifest.exists() else None


def cache_key(source: str, parameters: dict[str, Value], arch: str, stage: str = MAIN) -> str:
    return _digest(source, parameters, arch, stage, TOOLCHAIN, host_cpu(), RECIPE)


def compilers_key(backends: Sequence[Backend]) -> str | None:
    """What an entry's name ends with: a digest of the versions of its compilers besides the DSL.

    It is None if one of them is not installed.
    """
    versions = [backend.version() for backend in backends if backend is not CUTE]
    if None in versions:
        return None
    return f"-{_digest(versions)[:8]}" if versions else ""


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
