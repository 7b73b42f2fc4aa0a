"""The adapter over flash-attn-4. Blackwell builds are slow, so the tests share them."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.sass import nvdisasm
from fa4opt.build.artifact import labels_beside
from fa4opt.build.builder import Builder
from fa4opt.core.errors import BadInput
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.patches.unified import write_diff
from fa4opt.kernel import Kernel
from fa4opt.spec import default_kernel, load_spec
from fa4opt.workloads import parse_workload
from fa4opt.workloads.suites import CORE_SUITE, named_rows
from tests.conftest import ROOT
from tests.foreign import PAIRED, TURNS

ARCHS = ("sm_90a", "sm_100a", "sm_103a")
UPSTREAM = Kernel.named("upstream")
B200 = UPSTREAM.for_arch("sm_100a")
CAUSAL, DENSE = parse_workload("b2s1000h4-causal"), parse_workload("b3s1100h8kv2-lse")

# Stands in for the CUDA runtime, and prints the launch that a library's host code asks for.
RUNTIME = """
#include <stdio.h>
int _cudaLaunchKernelEx(const unsigned *c) {
  printf("[%u, %u, %u, %u, %u, %u, %u]\\n", c[0], c[1], c[2], c[3], c[4], c[5], c[6]);
  return fflush(stdout);
}
int _cudaGetDevice(int *device) { return *device = 0; }
int _cuKernelGetAttribute(int *value) { return *value = 0; }
int _cudaDeviceGetAttribute(int *value) { return *value = 227 * 1024, 0; }
int _cudaSetDevice(void) { return 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }
int _cudaLibraryGetKernel(void) { return 0; }
int _cudaLibraryLoadData(void) { return 0; }
int cuda_dialect_init_library_once(void) { return 0; }
"""
LAUNCH = """
import ctypes, json, sys
from pathlib import Path
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
import tvm_ffi
from fa4opt.runtime.loader import load_function
from fa4opt.kernel import Kernel
from fa4opt.spec import load_spec
from fa4opt.workloads import parse_workload

def as_if_on_gpu(tensor):
    room = tensor.new_empty(tensor.numel() + 128)  # CUDA aligns more strictly than the CPU does
    tensor = room[-room.data_ptr() % 128 // room.itemsize :][: tensor.numel()].view(tensor.shape)
    capsule, address = tensor.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
    address.restype, address.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    ctypes.c_int.from_address(address(capsule, b"dltensor") + 8).value = 2  # kDLCUDA
    return tvm_ffi.from_dlpack(capsule)

for library, shape, config, sms in json.loads(sys.argv[2]):
    workload = parse_workload(shape)
    spec, function = load_spec(Kernel.named("upstream").folder), load_function(Path(library))

    def on_gpu(*given):
        function(*(as_if_on_gpu(each) if hasattr(each, "stride") else each for each in given))

    spec.bind(on_gpu, workload, config, sms)(*workload.target_case().problem(0, "cpu").arguments)
"""
# Runs a recipe on tensors with no memory, which makes upstream compile and not launch.
FOLLOW_RECIPE = """
import sys, torch
with torch._subclasses.FakeTensorMode():
    q = k = v = torch.empty(2, 1000, 4, 128, dtype=torch.bfloat16, device="cuda")
    exec(sys.argv[1])
"""


def python(code, *words, **environment):
    paths = [*environment.pop("PYTHONPATH", []), ROOT]
    done = subprocess.run(
        [sys.executable, "-c", f"import gc; gc.disable()\n{code}", *map(str, words)],
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@cache
def listing(cubin):
    return subprocess.check_output([nvdisasm(), "-c", cubin], text=True)


@pytest.fixture(scope="module")
def built():
    """The plain causal kernel for sm_100a, and one with the named knobs turned."""
    turns = {"plain": {}, "turned": TURNS}
    with Builder("sm_100a", jobs=1) as builder:
        return {n: builder.build(B200, CAUSAL, B200.info.plain | t) for n, t in turns.items()}


@pytest.fixture(scope="module")
def paired():
    with Builder("sm_103a", jobs=1) as builder:
        return builder.build(UPSTREAM, DENSE, B200.info.plain | PAIRED)


@pytest.fixture(scope="module")
def patched(tmp_path_factory, builder):
    """A Hopper build with a patch to upstream's source: its sources, stack, config and artifact."""
    with closing(Sources(tmp_path_factory.mktemp("run"), UPSTREAM)) as sources:
        before, line = sources.files(), "        self.rescale_O_before_gemm = "
        name = "flash_fwd_sm90.py"
        after = before | {name: before[name].replace(line, f"{line}True or ")}
        stack = (sources.store(write_diff(before, after, "flash_attn/cute")),)
        config = UPSTREAM.default(CAUSAL) | {"tile_order": "linear", "tile_n": 96}
        yield sources, stack, config, builder.build(sources.kernel(stack), CAUSAL, config)


def test_the_threshold_and_the_schedule_reach_the_binary(built):
    for instruction in (r"FSETP[^;]*, -8,", "UGETNEXTWORKID"):
        found = [bool(re.search(instruction, listing(each.cubin))) for each in built.values()]
        assert found == [False, True]


def test_emulation_takes_its_share_of_the_exp2_instructions(built):
    full, fewer = (listing(each.cubin).count("MUFU.EX2") for each in built.values())
    assert fewer / full == pytest.approx(1 - TURNS["exp_emu_ratio"], abs=0.01)


def test_every_emulation_pattern_has_the_share_that_it_is_named_for():
    family = load_spec(B200.folder, "sm_100a").family
    assert list(family.EMULATION) == list(B200.info.knobs[0].values)
    assert [family.emulated_share(*each) for each in family.EMULATION.values()] == [
        *family.EMULATION
    ]


def test_the_command_builds_for_blackwell_and_says_that_it_has_not_run(inline_cli, built, paired):
    settings = [f"--set={name}={value}" for name, value in PAIRED.items()]
    words = ["--from=plain", "--kernel=upstream", "--arch=sm_103a", "--shape", DENSE.key]
    made = inline_cli.json("build", *words, *settings)
    assert (made["arch"], made["cubin"]) == ("sm_103a", str(paired.cubin))
    assert ".target\tsm_103a" in listing(paired.cubin) and "UTCHMMA.2CTA" in listing(paired.cubin)
    shown = inline_cli("build", "--from=plain", "--arch=sm_100a", "--shape", CAUSAL.key).stdout
    assert "not yet run on hardware" in shown and str(built["plain"].cubin) in shown
    assert B200.recipe(CAUSAL, B200.info.plain) in shown  # whole, though its lines are long


def test_knobs_depend_on_the_architecture(inline_cli):
    hopper, blackwell = (
        inline_cli.json("knobs", "--kernel=upstream", "--arch", a) for a in ARCHS[:2]
    )
    assert {"tile_n", "overlap"} <= {knob["name"] for knob in hopper["knobs"]}
    assert {*TURNS, "two_cta"} <= {knob["name"] for knob in blackwell["knobs"]}
    assert "not yet run on hardware" in blackwell["caveat"]
    assert "not sm_80" in inline_cli.error("knobs", "--kernel=upstream", "--arch=sm_80")
    assert [*map(default_kernel, (None, *ARCHS))] == ["hopper", "hopper", "upstream", "upstream"]


def test_the_host_code_launches_what_the_spec_says(tmp_path, builder, built, paired, patched):
    """A trace's buffer is laid out from the spec's grid, so the two must agree."""
    runtime = tmp_path / "runtime.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", runtime], input=RUNTIME.encode(), check=True
    )
    plain, b300 = B200.info.plain, UPSTREAM.for_arch("sm_103a")
    calls = [
        (B200, built["plain"], CAUSAL, plain, 148),
        (B200, built["turned"], CAUSAL, plain | TURNS, 148),
        *((b300, paired, DENSE, plain | PAIRED, sms) for sms in (148, 31)),
        (UPSTREAM, patched[3], CAUSAL, patched[2], 132),
    ]
    for text in ("3x40..300-h14kv2d64w99p16-sinks-softcap30-lse", "3x40..300-h2d192dv128"):
        config = UPSTREAM.default(ragged := parse_workload(text))
        calls.append((UPSTREAM, builder.build(UPSTREAM, ragged, config), ragged, config, 132))
    sent = [(str(made.library), w.key, config, sms) for _, made, w, config, sms in calls]
    seen = [*map(json.loads, python(LAUNCH, runtime, json.dumps(sent)).splitlines())]
    launches = [kernel.launch(*rest) for kernel, _, *rest in calls]
    assert seen == [[*each.grid, *each.block, each.shared_bytes] for each in launches]


def test_every_16_bit_row_of_the_suites_is_taken_on_hopper_and_gated_on_its_own_binary():
    spec = load_spec(UPSTREAM.folder)
    for name, workload in ((n, w) for n, w in named_rows().items() if not w.backward):
        assert not B200.takes(workload)
        assert UPSTREAM.takes(workload) == (workload.dtype != "fp8" and not workload.latent), name
        if UPSTREAM.takes(workload):
            config = UPSTREAM.default(workload)
            cases = [case.workload for case in spec.hard_cases(workload, True)]
            binaries = {str(spec.code_parameters(each, config)) for each in (workload, *cases)}
            assert len(binaries) == 1, name
            assert "flash_attn_varlen_func(" in UPSTREAM.recipe(workload, config)


def test_the_recipe_gives_plain_upstream_the_same_instructions(tmp_path, patched):
    sources, stack, config, artifact = patched
    assert "+++ b/flash_attn/cute/flash_fwd_sm90.py" in sources.diff(stack)
    recipe = sources.kernel(stack).recipe(CAUSAL, config)
    assert "True or" in recipe and "lpt=False" in recipe
    shutil.copytree(UPSTREAM.borrowed.files[0].parent, tmp_path / "flash_attn" / "cute")
    subprocess.run(["patch", "-p1"], input=recipe.encode(), cwd=tmp_path, check=True)
    python(
        FOLLOW_RECIPE,
        recipe.partition("--- a/")[0],
        PYTHONPATH=[tmp_path],
        CUDA_VISIBLE_DEVICES="",
        CUTE_DSL_ARCH="sm_90a",
        CUTE_DSL_KEEP="cubin",
        CUTE_DSL_DUMP_DIR=str(tmp_path),
        FLASH_ATTENTION_ARCH="sm_90a",
        FLASH_ATTENTION_NUM_SMS="132",
    )
    (theirs,) = tmp_path.glob("*.cubin")
    assert Cubin.read(theirs).code_sha256 == artifact.manifest.code_sha256
    assert not any("True or " in path.read_text() for path in UPSTREAM.borrowed.files)


def test_a_patched_copy_keeps_its_architecture_and_guards_the_knobs_lines(tmp_path):
    line = "            rescale_threshold = 8.0 if const_expr(self.v_dtype.width == 16) else 0.0"
    patch = f"--- flash_fwd_sm100.py\n+++ flash_fwd_sm100.py\n@@\n-{line}\n+{line[:32]}6.0\n"
    with closing(Sources(tmp_path, B200)) as sources:
        copy = sources.kernel((sources.store(patch),))
        assert copy.default(DENSE) == B200.default(DENSE) and copy.allows(
            DENSE, copy.default(DENSE)
        )
        with pytest.raises(BadInput, match="rescale_threshold replaces"):
            copy.check(DENSE, copy.info.plain)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_default_is_upstreams_own_choice_and_needs_no_patch(arch):
    kernel = UPSTREAM.for_arch(arch)
    spec, knobs = load_spec(kernel.folder, arch), kernel.info.knobs
    module = sys.modules[type(spec).__module__]
    for shape in (*CORE_SUITE, "b1s512h6kv2d96-fp16", "b1s4kh2-causal", "b2s300h6kv2d256"):
        workload = parse_workload(shape)
        config = kernel.default(workload)
        assert all(config[knob.name] in knob.values for knob in knobs)
        own = module.package.policy().select_fwd_config(module.problem(workload, arch))
        assert module.Plan.from_parameters(kernel.code_parameters(workload, config)).config == own
        assert "+++" not in kernel.recipe(workload, config)
        kernel.check(workload, kernel.info.plain)


@pytest.mark.parametrize(
    ("arch", "shape", "change", "message"),
    [
        ("sm_100a", "b8s8k-causal", {"persistence": "static"}, "Try persistence=dynamic"),
        ("sm_100a", "b8s8kd64", {"two_cta": True}, "Try two_cta=off"),
        ("sm_100a", "b8s8k", {"softmax_registers": 256}, "take 576 of 512 registers"),
        ("sm_100a", "b8s8k", {"tile_n": 128}, "no knob tile_n on sm_100a"),
        ("sm_103a", "b8s8kd192", {}, "not 192"),
        ("sm_90a", "b8s8kd256", {"tile_n": 128}, "321 KiB of shared memory"),
        ("sm_90a", "b8s8k", {"tile_m": 192, "tile_n": 128, "overlap": True}, "a consumer has 160"),
        ("sm_90a", "b70000s128", {}, "CUDA allows"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(arch, shape, change, message):
    kernel = UPSTREAM.for_arch(arch)
    with pytest.raises(BadInput, match=message):
        kernel.check(parse_workload(shape), kernel.info.plain | change)


def test_the_gates_cases_keep_the_grouping_that_is_compiled_in():
    cases = load_spec(UPSTREAM.folder).hard_cases(DENSE, thorough=True)
    assert [case.name for case in cases] == [case.name for case in DENSE.hard_cases(True)]
    assert {case.workload.heads / case.workload.kv_heads for case in cases} == {4}
    assert cases[-1].workload == DENSE


def test_labels_name_the_offsets_that_the_binary_waits_on(built, paired):
    for artifact in (built["turned"], paired):
        waited = re.findall(r"TRYWAIT[^;]*\+(0x\w+)\]", listing(artifact.cubin))
        names = labels_beside(artifact.cubin).mbarriers
        found = {names[int(offset, 16)] for offset in waited if offset != "0x8"}
        assert found - {"wait peer CTA", "wait tile", "wait tile slot"} == {
            *("wait Q slot", "wait KV", "wait KV slot", "wait P", "wait rest of P", "wait O"),
            *("wait output", "wait output slot"),
        }


def test_the_spec_answers_without_the_dsl_or_torch():
    code = (
        "import sys; from fa4opt.kernel import Kernel; from fa4opt.workloads import parse_workload;"
        "k, w = Kernel.named('upstream').for_arch('sm_100a'), parse_workload('b8s8k');"
        "print(k.code_parameters(w, k.default(w))['flash-attn-4'], k.digest[:0], end='');"
        "print({'torch', 'cutlass', 'flash_attn'} & sys.modules.keys())"
    )
    assert python(code).split() == ["4.0.0b43", "set()"]


@pytest.mark.parametrize(
    ("version", "message"),
    [("4.0.0b1", "tested with flash-attn-4 4.0.0b43"), ("4.0.0b43", "lacks")],
)
def test_another_version_or_a_broken_install_is_refused(cli, version, message):
    metadata = cli.folder / f"flash_attn_4-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Name: flash-attn-4\nVersion: {version}\n")
    paths = os.pathsep.join(map(str, (cli.folder, ROOT)))
    said = cli.error("build", "--kernel=upstream", "--shape=b8s8k", status=1, PYTHONPATH=paths)
    assert message in said and "pip install" in said


def test_a_missing_package_is_refused(tmp_path, monkeypatch):
    copy = Kernel(Path(shutil.copytree(UPSTREAM.folder, tmp_path / "upstream")))
    assert copy.info.knobs
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(RuntimeError, match="flash-attn-4, which is not installed"):
        copy.check(CAUSAL, copy.info.plain)
