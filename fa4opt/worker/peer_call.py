"""Calls a peer once, for `trace --kernel cudnn` to capture: `peer NAME SHAPE`."""

import sys

import torch

from fa4opt.core.errors import Fa4optError
from fa4opt.worker import peers
from fa4opt.workloads import parse_workload
from fa4opt.workloads.attention import Attention


def main(name: str, shape: str) -> None:
    workload = parse_workload(shape)
    problem = workload.target_case().problem(0, "cuda")
    if isinstance(workload, Attention) and workload.backward:
        peers.modes_of(name, workload, problem)[0].prepare(problem)(*problem.inputs)
    else:
        peers.BY_NAME[name](workload, *problem.inputs)[0]()
    torch.cuda.synchronize()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Fa4optError as error:
        sys.exit(str(error))
