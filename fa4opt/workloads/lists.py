"""Several shapes at once: the suites, and files of shapes."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fa4opt.workloads.interfaces import Workload
from fa4opt.workloads.mix import Mix, require_covered
from fa4opt.workloads.models import Model, read_model
from fa4opt.workloads.profiles import is_profile, read_profile
from fa4opt.workloads.suites import CORE_SUITE, SUITES, read_suite
from fa4opt.workloads.table import read_table, read_word

__all__ = ["CORE_SUITE", "names_a_file", "read_mix", "read_workloads"]


def names_a_file(word: str) -> bool:
    """Whether a word that may be either is for `read_mix`'s files, and not its texts."""
    dotted = "." in re.sub(r"(?<=[0-9kK]) *\.+ *(?=[0-9])", "", word)  # not 256..4096 or softcap2.5
    return word in SUITES or os.path.exists(word) or "/" in word or dotted  # noqa: PTH110 (never raises)


def read_mix(texts: Iterable[str], files: Iterable[Path] = (), model: Model | None = None) -> Mix:
    """A file is a list, a table, a PyTorch profiler trace or the name of a suite."""
    mix = Mix()
    for text in texts:
        workload, name = read_word(text)
        mix.add(workload, name=name)
    for path in files:
        if str(path) in SUITES and not path.is_file():
            mix.extend(read_suite(str(path)))
        else:
            mix.extend(read_profile(path) if is_profile(path) else read_table(path))
    if model:
        mix.extend(read_model(model))
    return mix


def read_workloads(texts: Iterable[str], files: Iterable[Path] = ()) -> Counter[Workload]:
    """Each workload once, in order of first mention, with how often it was mentioned."""
    files = list(files)
    mix = read_mix(texts, files)
    if files:
        require_covered(mix.coverage(), ", ".join(map(str, files)))
    return Counter({workload: mix.calls[workload] for workload in mix.workloads})
