"""An idea that goes on from a rejected one is made into an idea about the incumbent."""

from collections.abc import Sequence

from fa4opt.agent.idea import Idea
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.judge.patches.sources import Sources, Stack
from fa4opt.knobs import Config, changes
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import current_patches


def rejected_idea(number: int, entries: Sequence[Entry]) -> tuple[Stack, Config]:
    """Today's patches with that entry's own on top, and the knobs that it turned."""
    by_id = {entry.id: entry for entry in entries}
    entry = by_id.get(number)
    if not entry or entry.verdict != "rejected" or entry.parent not in by_id:
        raise BadInput(f"#{number} is not a rejected entry of this run")
    current = current_patches(entries)
    own = [entry.patch] if entry.patch and entry.patch not in current else []
    return (*current, *own), changes(by_id[entry.parent].config, entry.config)


def on_incumbent(idea: Idea, entries: Sequence[Entry], sources: Sources) -> Idea:
    """Its patch is then one diff from the accepted source, so it stands alone in the ledger."""
    if idea.onto is None:
        return idea
    stack, turned = rejected_idea(idea.onto, entries)
    try:
        sources.files(stack)
    except KernelFailed as failure:
        raise BadInput(f"the patch of #{idea.onto} does not apply today: {failure}") from None
    try:
        whole = (*stack, sources.store(idea.patch, stack)) if idea.patch else stack
        patch = sources.diff(whole, since=current_patches(entries))
    except KernelFailed as failure:
        raise BadInput(f"the patch does not apply on top of #{idea.onto}: {failure}") from None
    if not (patch or turned or idea.set):
        raise BadInput(f"the patch only undoes that of #{idea.onto}")
    why = f"{idea.why} (going on from #{idea.onto})"
    return idea.but(why=why, set=turned | idea.set, patch=patch or None, onto=None)
