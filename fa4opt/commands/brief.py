"""`brief`, and the source that it speaks of."""

from collections.abc import Sequence
from pathlib import Path

from fa4opt.agent.brief import Brief, make_brief
from fa4opt.agent.onto import rejected_idea
from fa4opt.commands.arguments import workloads_of
from fa4opt.core.records import Record
from fa4opt.judge.patches.sources import Sources
from fa4opt.ledger.history import current_patches
from fa4opt.ledger.run import kernel_of, read_run


class Source(Record):
    files: tuple[str, ...]  # as a patch names them
    text: str | None = None


def brief(folder: Path, shapes: Sequence[str] = ()) -> Brief:
    """What an agent needs for its next idea. `shapes` come first, and so get the detail."""
    return make_brief(folder, [workload.key for workload in workloads_of(shapes)])


def source(folder: Path, file: str | None = None, onto: int | None = None) -> Source:
    """The run's kernel with its accepted patches, and that of the rejected entry `onto`: the names
    of its files, and the text of one."""
    settings, entries = read_run(folder)
    sources = Sources(folder, kernel_of(settings, entries))
    stack = current_patches(entries) if onto is None else rejected_idea(onto, entries)[0]
    return Source(files=tuple(sources.tree(stack)), text=file and sources.text(file, stack))
