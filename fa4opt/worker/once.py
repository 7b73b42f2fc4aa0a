"""Launches a kernel for a tool that watches this process: `once FUNCTION ARGUMENT...`."""

import sys
from collections.abc import Callable

import torch

from fa4opt.core.errors import Fa4optError
from fa4opt.device.captured_launch import read_captured
from fa4opt.device.messages import Variant
from fa4opt.spec import load_spec
from fa4opt.worker.peers import modes_of
from fa4opt.worker.relaunch import Relaunch
from fa4opt.worker.server import bind_variant
from fa4opt.workloads import parse_workload


def built(variant_json: str, shape: str, cases: str) -> None:
    """A variant, on its `target` case or on its `hard` ones."""
    variant, workload = Variant.model_validate_json(variant_json), parse_workload(shape)
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    spec = load_spec(variant.kernel)
    for case in spec.hard_cases(workload, False) if cases == "hard" else [workload.target_case()]:
        launch = bind_variant(variant, case.workload, sms)
        arguments = case.problem(0, "cuda").arguments
        launch(*arguments)
        torch.cuda.synchronize()
        if cases == "target":
            with torch.cuda.profiler.profile():  # a profiler sees only this second, warm launch
                launch(*arguments)
                torch.cuda.synchronize()


def captured(variant_json: str) -> None:
    """A launch that was captured from a program."""
    variant = Variant.model_validate_json(variant_json)
    relaunch = Relaunch(read_captured(variant.kernel), variant.library)
    relaunch.restore()
    relaunch.run(variant.library)  # which leaves L2 as a timed launch finds it
    relaunch.put_back()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        relaunch.launch_as_is(variant.library)
        torch.cuda.synchronize()


def peer(name: str, shape: str) -> None:
    """A peer's first mode, for `trace --kernel cudnn` to capture."""
    workload = parse_workload(shape)
    problem = workload.target_case().problem(0, "cuda")
    modes_of(name, workload, problem)[0].prepare(problem)(*problem.inputs)
    torch.cuda.synchronize()


if __name__ == "__main__":
    functions: dict[str, Callable[..., None]] = {"built": built, "captured": captured, "peer": peer}
    try:
        functions[sys.argv[1]](*sys.argv[2:])
    except Fa4optError as error:
        sys.exit(str(error))
