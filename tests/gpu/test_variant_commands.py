"""Commands that are given a variant's file."""

import subprocess
import sys

import pytest

from fa4opt.runtime import reach
from fa4opt.trace.file import load_trace
from tests.conftest import ROOT
from tests.flex_reference import EXAMPLES

pytestmark = pytest.mark.gpu

ALIBI = ("--variant", EXAMPLES / "alibi.py")
FROM_A_BUNDLE = """
import sys, torch, fa4opt
from fa4opt.workloads.gate import RATIO_LIMIT
from tests.flex_reference import error_ratios, example

score_mod, mask_mod = example("alibi", "cuda")
given = [torch.randn(2, 16, 700, 128, dtype=torch.bfloat16, device="cuda") for _ in range(4)]
turned = (each.transpose(1, 2) for each in given[:3])
out = fa4opt.attention(*turned, score_mod=score_mod, mask_mod=mask_mod).transpose(1, 2)
assert "cutlass" not in sys.modules
assert error_ratios([out], *given, score_mod, mask_mod)[0] <= RATIO_LIMIT
"""


def test_whatif_delays_a_variant_and_leaves_its_output_alone(inline_cli):
    found = inline_cli.json("whatif", "--shape", "b2s2048", *ALIBI, "--quick", "-o", "a.fa4trace")
    assert found["kernel"] == "variant" and all(site["same_output"] for site in found["sites"])
    assert any(site["role"] == "consumer" and site["in_loop"] for site in found["sites"])
    lines = load_trace(inline_cli.folder / "a.fa4trace").listing.lines
    assert any(line.file == "alibi.py" and "slope[h]" in line.text for line in lines)


def test_try_gates_and_times_a_change_of_a_variant(inline_cli):
    words = ("--out", "run", "--shape", "b2s2048", *ALIBI, "--set", "sorted_waves=0", "--no-trace")
    found = inline_cli.json("try", *words, "--why", "no tile goes out by its length")
    assert found["reason"] in ("faster", "slower", "inconclusive"), found["detail"]
    assert found["timing"] and not found["errors"]["failure"]
    assert inline_cli.json("log", "run")["kernel"] == "variant"


def test_a_bundle_serves_a_variant_with_an_empty_cache(inline_cli, monkeypatch):
    monkeypatch.setattr(reach, "_dense_lengths", list)
    monkeypatch.setattr(reach, "_classes", list)
    inline_cli.json("bundle", "--shape", "b2s2048", *ALIBI, "-o", "bundle")
    bundle, cache = inline_cli.folder / "bundle", inline_cli.folder / "cache"
    places = {"FA4OPT_BUNDLE": str(bundle), "FA4OPT_CACHE": str(cache)}
    command, environment = [sys.executable, "-c", FROM_A_BUNDLE], inline_cli.environment | places
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not [*cache.rglob("*.cubin")]
