"""Times the choice of a config for a new shape, with 1,000 tuned entries. It needs no GPU."""

import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from fa4opt.kernel import Kernel
from fa4opt.runtime import tuned
from fa4opt.workloads.dense import Shape, parse_shape

ENTRIES, LOOKUPS = 1000, 2000


def random_shape(chance: random.Random) -> Shape:
    keys, heads = round(2 ** chance.uniform(7, 16)), chance.choice((8, 16, 32))
    size, causal = chance.choice((64, 128, 256)), chance.random() < 0.5
    return Shape(
        chance.randint(1, 64), keys, keys, heads=heads, kv_heads=8, head_dim=size, causal=causal
    )


def write_store(path: Path, chance: random.Random) -> None:
    """Made-up shapes, each with the config of the shipped entry that is nearest to it."""
    entries = [entry for entry in tuned.stores()["shipped"] if entry.kernel == "hopper"]
    shipped = {parse_shape(entry.shape): entry for entry in entries}
    shapes = (random_shape(chance) for _ in range(ENTRIES))
    made_up = (shipped[min(shipped, key=shape.distance)].but(shape=shape.key) for shape in shapes)
    tuned.Store(entries=tuple(made_up)).write(path)


def lookup_us(chance: random.Random) -> float:
    """The median over shapes that are each new. The index is built first, as at a model's start."""
    kernel, times = Kernel.named("hopper"), []
    tuned.choose(kernel, random_shape(chance))
    for shape in [random_shape(chance) for _ in range(LOOKUPS)]:
        start = time.perf_counter()
        tuned.choose(kernel, shape)
        times.append(time.perf_counter() - start)
    return 1e6 * median(times)


def main() -> None:
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FA4OPT_TUNED"] = str(path := Path(folder, "tuned.json"))
        write_store(path, chance)
        print(f"{lookup_us(chance):.1f} µs a lookup, with {ENTRIES:,} entries")


if __name__ == "__main__":
    main()
