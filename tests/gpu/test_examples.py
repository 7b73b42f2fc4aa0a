"""The examples that nvcc and CUDA Tile compile. Each is skipped where its compiler is missing."""

import ctypes
import os

import pytest

from fa4opt.core import backends
from fa4opt.device.choice import open_runner
from fa4opt.kernel import Kernel
from fa4opt.runtime.loader import load_function
from fa4opt.trace.record import QUICK, record_trace
from fa4opt.workloads import parse_workload
from tests.conftest import ROOT

pytestmark = pytest.mark.gpu

needs_nvcc = pytest.mark.skipif(not backends.NVCC.version(), reason="nvcc is not installed")
needs_source = pytest.mark.skipif("FLASH_ATTN_SOURCE" not in os.environ, reason="see the docs")
DENSE = parse_workload("b32s1024-causal")


def example(name):
    """It has a worker of its own, since a worker learns of a kernel's family when it starts."""
    return open_runner(Kernel.named(str(ROOT / "examples" / name)), seed=1)


def require_right_and_traced(runner, workload, config):
    assert runner.gate(workload, config, thorough=True).failure is None
    fidelity = record_trace(runner, workload, config, QUICK).header.fidelity
    assert fidelity.records and not fidelity.corrupt
    assert fidelity.bit_identical or fidelity.within_budget


@needs_nvcc
@pytest.mark.parametrize("cluster", [1, 4])
def test_cuda_code_multicasts_through_tensor_maps_in_a_cluster(cluster):
    config = {"cluster": cluster, "tile_rows": 32}
    with example("cuda") as scale:
        require_right_and_traced(scale, parse_workload("scaled:8x1024x1024"), config)


@needs_nvcc
@needs_source
def test_flash_attention_2_is_right_and_refuses_a_struct_of_another_size():
    with example("flash2") as flash2:
        config = flash2.kernel.default(DENSE)
        require_right_and_traced(flash2, DENSE, config)
        function = load_function(flash2.variant(DENSE, config).library)
    with pytest.raises(TypeError, match="has 176 bytes, and c_long has 8"):
        function((1, 1, 1), ctypes.c_int64())


@pytest.mark.skipif(not backends.TILE.version(), reason="CUDA Tile is not installed")
def test_attention_in_cuda_tile_is_right_and_traced():
    with example("tile") as tile:
        require_right_and_traced(tile, DENSE, tile.kernel.info.plain)
