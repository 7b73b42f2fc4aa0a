"""What a variant's file adds to a workload. Importing this module imports PyTorch."""

from dataclasses import replace
from pathlib import Path

from fa4opt.core.errors import BadInput
from fa4opt.variants.files import register
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.interfaces import Workload


def with_variant(workloads: list[Workload], file: Path) -> list[Attention]:
    name, changed = register(file), []
    for each in workloads:
        if not isinstance(each, Attention) or each.variant not in ("", name):
            why = "has another variant" if isinstance(each, Attention) else "is not attention"
            raise BadInput(f"--variant cannot be applied to {each.key}, which {why}")
        changed.append(replace(each, variant=name))
    return changed
