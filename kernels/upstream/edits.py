"""Knobs that upstream's config has no field for. Each replaces a piece of one line of its source.

The same edits make the binary and the printed patch, so the two cannot disagree.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fa4opt.core.errors import BadInput

from . import package
from .knobs import OWN_L2_GROUP_MB, OWN_THRESHOLD
from .plan import Plan

_SCHEDULER = "tile_scheduler.py"
_GROUP_BYTES = "size_l2 = 50 * 1024 * 1024  # 40 MB for K & V"
_RAGGED_GROUP_BYTES = "size_l2 = 50 * 1024 * 1024  # 50 MB for K & V"


class _Edit(NamedTuple):
    knob: str
    file: str
    old: str
    new: str


def edited_files(plan: Plan) -> dict[str, str]:
    """The new text of each file that this plan changes."""
    files: dict[str, str] = {}
    for edit in _edits(plan):
        text = files.get(edit.file) or package.source(edit.file).read_text()
        if (found := text.count(edit.old)) != 1:
            raise BadInput(
                f"this value of {edit.knob} replaces {edit.old!r}, which {edit.file} has {found} "
                "times, not once. A patch must leave that line alone."
            )
        files[edit.file] = text.replace(edit.old, edit.new)
    return files


def _edits(plan: Plan) -> Iterator[_Edit]:
    if plan.backward:
        return
    kernel = "flash_fwd_sm100.py" if plan.blackwell else "flash_fwd_sm90.py"
    if plan.blackwell and plan.rescale_threshold != OWN_THRESHOLD:
        line = "rescale_threshold = {:.1f} if"
        old, new = map(line.format, (OWN_THRESHOLD, plan.rescale_threshold))
        yield _Edit("rescale_threshold", kernel, old, new)
    if not (plan.causal or (plan.local and plan.ragged)):
        return
    group_bytes = _RAGGED_GROUP_BYTES if plan.ragged else _GROUP_BYTES
    if plan.tile_order == "linear":
        yield _Edit("tile_order", kernel, "lpt=self.is_causal or self.is_local,", "lpt=False,")
        yield _Edit("tile_order", _SCHEDULER, group_bytes, "size_l2 = 1  # one head in a section")
    elif plan.tile_order == "lpt" and plan.l2_group_mb != OWN_L2_GROUP_MB:
        new = f"size_l2 = {plan.l2_group_mb} * 1024 * 1024"
        yield _Edit("l2_group_mb", _SCHEDULER, group_bytes, new)
    elif plan.tile_order == "lpt_global" and not plan.config.lpt_global:
        yield _Edit("tile_order", _SCHEDULER, "const_expr(args.lpt_global)", "const_expr(args.lpt)")
