"""What stops a wrong result that only a GPU can show."""

import subprocess
import sys

import pytest
import torch

from fa4opt.commands.searching import search
from fa4opt.commands.session import Request
from fa4opt.commands.watching import Watcher
from fa4opt.kernel import Kernel
from fa4opt.runtime import tuned
from fa4opt.search.loop import Budget
from fa4opt.workloads import parse_workload

pytestmark = pytest.mark.gpu

# Every entry of the table names one page, so the request needs no memory to speak of.
TOO_LONG = """
import torch
from fa4opt.flash import flash_attn_with_kvcache
torch.set_default_device("cuda")
q, cache = torch.ones(1, 1, 8, 128).bfloat16(), torch.ones(1, 4096, 2, 128).bfloat16()
table = torch.zeros(1, 2**18 + 1, dtype=torch.int32)
for keys in (2**20, 2**30 + 1):
    out = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=keys, page_table=table, causal=1)
    print(keys, out.mean().item(), flush=True)
"""


def test_a_request_of_over_2_to_the_30_keys_stops_the_launch():
    """The trap ends its process's CUDA context."""
    ran = subprocess.run(
        [sys.executable, "-c", TOO_LONG], capture_output=True, text=True, timeout=120
    )
    assert ran.stdout == f"{2**20} 1.0\n", ran.stderr
    assert ran.returncode and "CUDA error" in ran.stderr


def test_a_search_replaces_a_tuned_config_that_errs_too_much(tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_TUNED", str(tmp_path / "tuned.json"))
    kernel, workload = Kernel.named("fp8"), parse_workload("2x512-h8kv2-fp8")
    card, warnings = torch.cuda.get_device_name(), []
    coarse = kernel.info.plain | {"pv_type": "fp8", "rescale_threshold": 2, "flush_blocks": 8}
    names = {"kernel": "fp8", "device": card, "shape": workload.key}
    tuned.save(tuned.Tuned(**names, config=coarse, identity="", toolchain="", time=""))
    assert tuned.config_for(kernel, workload, card)["pv_type"] == "fp8"

    watcher = Watcher()
    watcher.warn = warnings.append
    request = Request(tmp_path / "run", [workload], start="plain", max_error=0.01)
    search(request, Budget(trials=0), peers=False, watcher=watcher)

    assert tuned.config_for(kernel, workload, card)["pv_type"] == "fp16"
    assert any("over --max-error" in warning for warning in warnings)
