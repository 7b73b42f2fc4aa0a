"""Compiles and loads a variant of each bundled kernel: `compile_bundled.py DSL_VERSION`.

CI runs this with the older CuTe DSL, which serving engines pin. It needs no GPU.
"""

import sys

from fa4opt.build.builder import Builder
from fa4opt.core.paths import bundled
from fa4opt.kernel import Kernel
from fa4opt.runtime.loader import load_function
from fa4opt.runtime.tuned import config_for
from fa4opt.spec import bundled_kernels
from fa4opt.workloads import parse_workload
from fa4opt.workloads.variants import with_variant

# Each kernel builds those that it takes. Between them they reach most of the device code.
SHAPES = (
    "b8s8192-causal-lse",
    "1x512over2048+8x1over4096-h32kv8w1024p16-sinks-softcap50",
    "4x256..2048-h8kv2w1024-sinks-softcap50-bwd-deterministic",
    "1x512over2048+8x1over4096-h32kv8p16-fp8kv",
    "8x1over4096-h8p64-fp8ds-mla-top2048",
)
VARIANT = bundled("examples") / "variants" / "documents.py"
UNUSED = ("upstream_backward", "variant_backward")  # no engine calls these, and they compile slowly


def main(version: str) -> None:
    shapes = [*map(parse_workload, SHAPES), *with_variant([parse_workload("b2s16384")], VARIANT)]
    kernels = [Kernel.named(name) for name in bundled_kernels() if name not in UNUSED]
    if missed := [each.info.name for each in kernels if not any(map(each.takes, shapes))]:
        sys.exit(f"SHAPES has none for {', '.join(missed)}")
    with Builder("sm_90a") as builder:
        builds = {
            f"{kernel.info.name} {shape.key}": builder.submit(
                kernel, shape, config_for(kernel, shape)
            )
            for kernel in kernels
            for shape in filter(kernel.takes, shapes)
        }
        for name, build in builds.items():
            for stage in build.result().stages.values():
                made = stage.manifest
                if f" {version} " not in made.toolchain:
                    sys.exit(f"{name} was built with {made.toolchain}, not {version}")
                load_function(stage.library)
                print(f"{name}: {made.toolchain}, {made.spill_bytes} bytes of spills")


if __name__ == "__main__":
    main(*sys.argv[1:])
