"""PyTorch profiler traces as a source of shapes."""

import gzip
import json
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fa4opt.core.errors import BadInput
from fa4opt.workloads.dense import parse_shape
from fa4opt.workloads.lists import read_mix
from tests.conftest import ROOT

SAMPLE = ROOT.parent / "shared" / "samples" / "torch-profile-bert-small-h100.json.gz"


def profile(path, run, record_shapes=True):
    with torch.profiler.profile(record_shapes=record_shapes) as recorded:
        run()
    recorded.export_chrome_trace(str(path))
    return read_mix([], [path])


def tensor(heads=4, length=32, dtype=torch.bfloat16, **options):
    return torch.randn(2, heads, length, 64, dtype=dtype, **options)


def test_each_call_of_a_real_profile_counts_once_or_has_its_reason(tmp_path):
    q, kv, long = tensor(), tensor(heads=2), tensor(length=48)

    def model():
        for _ in range(3):
            sdpa(q, kv, kv, is_causal=True, enable_gqa=True)
        sdpa(q, long, long)
        with torch.autocast("cpu", torch.bfloat16):
            sdpa(*[tensor(dtype=torch.float32, length=8)] * 3)
        sdpa(q, long, long, is_causal=True)
        sdpa(q, q, q, attn_mask=torch.ones(32, 32, dtype=torch.bool))
        sdpa(q, q, q, dropout_p=0.1)
        sdpa(*[tensor(dtype=torch.float32, requires_grad=True)] * 3).sum().backward()
        sdpa(*[tensor(length=16, requires_grad=True)] * 3, is_causal=True).sum().backward()

    mix = profile(tmp_path / "trace.json", model)
    assert {each: mix.calls[each] for each in mix.workloads} == {
        parse_shape("b2s32h4kv2d64-causal"): 3,
        parse_shape("b2s48q32h4d64"): 1,
        parse_shape("b2s8h4d64"): 1,
        parse_shape("b2s16h4d64-causal"): 1,
        parse_shape("b2s16h4d64-causal-bwd"): 1,
    }
    assert sorted((each.reason, each.calls) for each in mix.coverage().unsupported) == [
        ("it has a mask or bias tensor", 1),
        ("it has dropout", 1),
        ("it is float, not bf16 or fp16", 1),
        ("it is float, not bf16 or fp16", 1),
        ("its causal mask is aligned top-left", 1),
    ]


def test_fa3_is_read_from_its_operators_though_fa4_has_a_function_of_the_same_name(tmp_path):
    library = torch.library.Library("flash_attn_3", "FRAGMENT")
    unused = ", ".join(f"Tensor? a{n}" for n in range(20))
    mask = "bool causal, int left, int right"
    library.define(
        f"fwd(Tensor q, Tensor k, Tensor v, {unused}, float? s, {mask}, int c, float cap) -> Tensor"
    )
    library.impl("fwd", lambda q, *_: q + 0, "CPU")

    class FlashAttnFunc(torch.autograd.Function):
        @staticmethod
        def forward(_, q, k, v, scale, causal, window):
            return torch.ops.flash_attn_3.fwd(q, k, v, *[None] * 21, causal, *window, 0, 0.0)

    arguments = *[tensor()] * 3, None, True, (2, 0)
    mix = profile(tmp_path / "trace.json", lambda: FlashAttnFunc.apply(*arguments))
    assert (mix.calls, mix.notes) == ({parse_shape("b2s4h32d64w3"): 1}, [])


def test_a_profile_without_shapes_says_how_to_get_them(tmp_path, inline_cli):
    profile(tmp_path / "trace.json", lambda: sdpa(*[tensor()] * 3), record_shapes=False)
    assert "record_shapes=True" in inline_cli.error("search", "--shapes", "trace.json")


@pytest.mark.skipif(not SAMPLE.exists(), reason="the sample from an H100 is not in the repository")
def test_a_gpu_profile_gives_its_calls_and_their_kernels_time():
    mix, shape = read_mix([], [SAMPLE]), parse_shape("b1s141h8d64")
    events = json.loads(gzip.decompress(SAMPLE.read_bytes()))["traceEvents"]
    kernels = [e["dur"] for e in events if e.get("cat") == "kernel" and "flash_fwd" in e["name"]]
    assert (mix.calls, mix.gpu_us) == ({shape: 4}, {shape: pytest.approx(sum(kernels))})


def call(start, length, launch, us):
    """The events of one call as the profiler writes them on a GPU."""
    arguments = {"Input Dims": [[1, 8, length, 64]] * 3 + [[]] * 3, "Input type": ["c10::Half"] * 3}
    arguments["Concrete Inputs"] = ["", "", "", "", "0.", "False"]
    here, link = {"ph": "X", "pid": 1, "tid": 1}, {"args": {"correlation": launch}}
    name = "aten::scaled_dot_product_attention"
    return [
        here | {"cat": "cpu_op", "name": name, "ts": start, "dur": 9, "args": arguments},
        here
        | link
        | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": start + 1, "dur": 1},
        here | link | {"cat": "kernel", "name": "void flash_fwd_kernel<64>()", "ts": 0, "dur": us},
    ]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, b"\xef\xbb\xbf".__add__])
def test_shares_follow_gpu_time_and_kernels_in_a_graph_are_not_lost(tmp_path, pack):
    events = call(0, 128, 1, 60) + call(10, 4096, 2, 15) + call(20, 128, 3, 25)[1:]
    (path := tmp_path / "trace").write_bytes(pack(json.dumps(events[::-1]).encode()))
    coverage = read_mix([], [path]).coverage()
    assert coverage.basis == "GPU time"
    assert [(s.shape[:6], s.share) for s in coverage.covered] == [("b1s128", 0.6), ("b1s409", 0.15)]
    (graphed,) = coverage.unsupported
    assert (graphed.shape, graphed.share) == ("flash_fwd_kernel", 0.25)


WHOLE = json.dumps({"traceEvents": call(0, 128, 1, 60)}).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WHOLE[:-30], "not a whole PyTorch profiler trace"),
        (gzip.compress(WHOLE)[:-30], "not a whole PyTorch profiler trace"),
        (b'{"hidden_size": 4096}', "no traceEvents"),
        (b'{"traceEvents": [{"cat": "other"}]}', "no attention calls"),
        (b'{"traceEvents": [3]}', "would not write"),
    ],
    ids=range(5),
)
def test_a_bad_profile_names_its_cause(tmp_path, content, cause):
    (path := tmp_path / "trace.json").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        read_mix([], [path])


def test_a_large_profile_is_read_in_little_more_memory_than_its_size(tmp_path):
    """Every event is one that has to be kept, which no real trace comes near."""
    path, calls = tmp_path / "large.json", 0
    form = json.dumps(call(111111, 128, 222222, 5))[1:-1] + ",\n"
    form = form.replace("111111", "%(n)d0").replace("111112", "%(n)d1").replace("222222", "%(n)d")
    with path.open("w") as file:
        file.write('{"traceEvents": [')
        while file.tell() < 60e6:
            file.write("".join(form % {"n": calls + n} for n in range(1, 1001)))
            calls += 1000
        file.write("{}]}")
    script = (
        "import sys, pathlib, re; from fa4opt.workloads.lists import read_mix;"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]);"
        "before = peak();"
        "print(*read_mix([], [pathlib.Path(sys.argv[1])]).gpu_us.values(), peak() - before)"
    )
    us, kilobytes = subprocess.check_output([sys.executable, "-c", script, path], cwd=ROOT).split()
    path.unlink()
    assert float(us) == 5 * calls
    assert int(kilobytes) < 100e3
