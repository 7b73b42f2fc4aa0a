"""The kernels' counters. A patched copy of this file has its own, so it cannot dirty these."""

from fa4opt.runtime.counters import Counters

COUNTERS = Counters()
