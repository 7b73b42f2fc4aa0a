"""Families of workloads: what a call's inputs and outputs are, and how it is judged."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache, cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.core.folders import import_from
from fa4opt.workloads.arguments import outputs_of
from fa4opt.workloads.dense import Shape, parse_shape
from fa4opt.workloads.gate import ATTENTION_OUTPUTS, Output
from fa4opt.workloads.interfaces import Workload
from fa4opt.workloads.ragged import Batch, parse_batch
from fa4opt.workloads.requests import starts_with_requests
from fa4opt.workloads.suites import row_named

ENTRY_POINTS = "fa4opt.families"
ATTENTION_PEERS = ("upstream", "cudnn", "fa3", "flashinfer")
FP8_PEERS = ("fa3", "vllm", "flashinfer")
LATENT_PEERS = ("flashmla", "fa3")
BACKWARD_PEERS = ("upstream", "cudnn", "fa3")
VARIANT_PEERS = ("upstream", "cudnn", "flex")
FAMILY_FILE = "family.py"
# Lists the folders whose families are in use. Child processes inherit it, and so know them too.
VARIABLE = "FA4OPT_FAMILIES"

_PREFIX = re.compile(r"\s*([a-z][a-z0-9_]{0,39}):")


@dataclass(frozen=True)
class Family:
    """A workload gives its own FLOPs, bytes and test cases. This holds what all of them share.

    Outside the two bundled families, a workload's key begins with its family's name and a colon.
    """

    name: str
    kind: type  # of its workloads: a frozen dataclass that fits the `Workload` protocol
    parse: Callable[[str], Any]  # reads a workload's key
    inputs: tuple[str, ...]  # the names of a problem's inputs
    outputs: tuple[Output, ...]
    # Whether launches must repeat bit for bit. If not, each is held to the outputs' budgets.
    deterministic: Callable[[Any], bool] = lambda _: True
    peers: tuple[str, ...] = ()
    # For the peers that fa4opt does not know. Each takes a workload and its inputs, and returns a
    # call that gives the first output, and its own version.
    own_peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    def peers_of(self, workload: Any) -> tuple[str, ...]:
        return self.peers

    def budgets(self, workload: Any) -> tuple[Output, ...]:
        return self.outputs

    def fields_in_use(self, workload: Any) -> list[str]:
        """The fields that a kernel must understand: all that are not at their default."""
        return [
            name
            for name, default in self._defaults.items()
            if default is MISSING or getattr(workload, name) != default
        ]

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return {each.name: each.default for each in fields(self.kind)}


@dataclass(frozen=True)
class _Attention(Family):
    """A backward pass has its forward's text and fields, but other tensors, budgets and peers."""

    inputs: tuple[str, ...] = ("q", "k", "v")  # and what the features add
    outputs: tuple[Output, ...] = ATTENTION_OUTPUTS
    deterministic: Callable[[Any], bool] = lambda work: work.deterministic or not work.backward

    def peers_of(self, workload: Any) -> tuple[str, ...]:
        if workload.variant:
            return VARIANT_PEERS
        if workload.backward:
            return BACKWARD_PEERS
        if workload.latent:
            return LATENT_PEERS
        return FP8_PEERS if workload.dtype == "fp8" else ATTENTION_PEERS

    def budgets(self, workload: Any) -> tuple[Output, ...]:
        return outputs_of(workload)

    def fields_in_use(self, workload: Any) -> list[str]:
        """`rising` only chooses test values, and V's head size is K's by default."""
        idle = ("rising", "head_dim_v") if workload.head_dim_v == workload.head_dim else ("rising",)
        return [name for name in super().fields_in_use(workload) if name not in idle]


DENSE, RAGGED = _Attention("dense", Shape, parse_shape), _Attention("ragged", Batch, parse_batch)
_by_name: dict[str, Family] = {family.name: family for family in (DENSE, RAGGED)}
_by_kind = {family.kind: family for family in _by_name.values()}


def register(family: Family) -> None:
    """Make a family known to this process. The first to take a name keeps it."""
    if not isinstance(family, Family) or not _PREFIX.fullmatch(f"{family.name}:"):
        raise TypeError("FAMILY must be a Family whose name is lower-case letters, digits and _")
    _by_name.setdefault(family.name, family)
    _by_kind.setdefault(family.kind, family)


def register_folder(folder: Path) -> None:
    """Make the `FAMILY` in a folder's `family.py` known to this process and to its children."""
    register(_family_in(folder))
    if str(folder) not in (listed := _listed_folders()):
        os.environ[VARIABLE] = os.pathsep.join([*listed, str(folder)])


def find_family(name: str) -> Family | None:
    """Look among those that are registered, then in the listed folders, then in packages."""
    if name not in _by_name:
        for folder in (Path(entry).resolve() for entry in _listed_folders()):
            if (folder / FAMILY_FILE).is_file():
                register(_family_in(folder))
    if name not in _by_name and (point := _entry_points().get(name)):
        register(point.load())
    return _by_name.get(name)


def family_of(workload: Any) -> Family:
    return _by_kind.get(type(workload)) or family_of_text(workload.key)


def parse_workload(text: str) -> Workload:
    """A workload of any family that is known here, or the name of a row in one of the suites."""
    name = text.strip().lower()
    row = row_named(name) if re.fullmatch(r"[a-z]{2}[a-z0-9-]{1,60}", name) else None
    return row or family_of_text(text).parse(text)


def family_of_text(text: str) -> Family:
    if not (prefix := _PREFIX.match(text)):
        return RAGGED if starts_with_requests(text) else DENSE
    if (family := find_family(prefix[1])) in (None, DENSE, RAGGED):
        raise BadInput(
            f"bad shape {text[:200]!r}: no workload family here uses the prefix {prefix[1]!r}. "
            f"Install its package, or name the folder that has its {FAMILY_FILE} with --kernel "
            f"or in {VARIABLE}."
        )
    assert family
    return family


def _listed_folders() -> list[str]:
    return [entry for entry in os.environ.get(VARIABLE, "").split(os.pathsep) if entry]


def _family_in(folder: Path) -> Any:
    return getattr(import_from(folder, Path(FAMILY_FILE).stem), "FAMILY", None)


@cache
def _entry_points() -> dict[str, EntryPoint]:
    """Each is named for its family, so that only the one that is asked for is imported."""
    return {point.name: point for point in entry_points(group=ENTRY_POINTS)}
