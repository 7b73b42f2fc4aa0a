"""Calls the example once, for `fa4opt trace`: python call.py SHAPE NUM_SPLITS SM_MARGIN."""

import sys

import torch
from spec import run

from fa4opt.workloads import parse_workload

shape, num_splits, sm_margin = sys.argv[1:]
problem = parse_workload(shape).target_case().problem(0, "cuda")
run(*problem.arguments, num_splits=int(num_splits), sm_margin=int(sm_margin))
torch.cuda.synchronize()
