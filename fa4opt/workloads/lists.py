"""Several shapes at once: the suites, and files of shapes."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from fa4opt.core.errors import BadInput
from fa4opt.workloads.batching import read_load
from fa4opt.workloads.drawn import names_a_draw, read_draw
from fa4opt.workloads.mix import Mix
from fa4opt.workloads.models import Model, Served, read_served
from fa4opt.workloads.profiles import is_profile, read_profile
from fa4opt.workloads.suites import SUITES, read_suite
from fa4opt.workloads.table import read_table, read_word
from fa4opt.workloads.traffic import is_traffic


def names_a_file(word: str) -> bool:
    """Whether a word that may be either is for `read_mix`'s files, and not its texts."""
    dotted = "." in re.sub(r"(?<=[0-9kK]) *\.+ *(?=[0-9])", "", word)  # not 256..4096 or softcap2.5
    named = word in SUITES or names_a_draw(word)
    return named or os.path.exists(word) or "/" in word or dotted  # noqa: PTH110 (never raises)


def read_mix(texts: Iterable[str], files: Iterable[Path] = (), model: Model | None = None) -> Mix:
    """A file is a list, a table, a PyTorch profiler trace, a suite's name or `random:N`."""
    mix = Mix()
    for text in texts:
        workload, name = read_word(text)
        mix.add(workload, name=name)
    for path in files:
        if str(path) in SUITES and not path.is_file():
            mix.extend(read_suite(str(path)))
        elif names_a_draw(str(path)) and not path.is_file():
            mix.extend(read_draw(str(path)))
        else:
            mix.extend(_read_file(path))
    if model:
        mix.extend(mix_of(read_served(model), model))
    return mix


def _read_file(path: Path) -> Mix:
    try:
        return read_profile(path) if is_profile(path) else read_table(path)
    except BadInput:
        if is_traffic(path):
            raise BadInput(
                f"{path} holds requests, and not shapes. Give it as --traffic, with --model."
            ) from None
        raise


def mix_of(served: Served, model: Model) -> Mix:
    if model.traffic:
        return read_load(served, model.traffic)
    mix = Mix()
    mix.extend(served.mix)
    mix.extend(served.tower)
    return mix
