"""Launches a captured kernel once for a profiler: `single_relaunch VARIANT_JSON`."""

import sys

import torch

from fa4opt.device.captured_launch import read_captured
from fa4opt.device.messages import Variant
from fa4opt.worker.relaunch import Relaunch


def main(variant_json: str) -> None:
    variant = Variant.model_validate_json(variant_json)
    relaunch = Relaunch(read_captured(variant.kernel), variant.library)
    relaunch.restore()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        relaunch.launch_as_is(variant.library)
        torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
