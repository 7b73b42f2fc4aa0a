"""Reading and splicing binaries of upstream on Hopper, of Triton and of nvcc."""

import random
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from fa4opt.binary.buffer import HEADER, Layout
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.encode import signalled, wait_mask
from fa4opt.binary.flow import copy_scoreboards, find_regions, flow_graph
from fa4opt.binary.inspection import inspect, write_spliced
from fa4opt.binary.reader import Binary
from fa4opt.binary.registers import Temporaries
from fa4opt.binary.sass import Instruction, disassemble
from fa4opt.binary.splice import obstacle, splice, splice_ends
from fa4opt.core.cards import Arch
from fa4opt.core.errors import BadInput
from fa4opt.core.symbols import kernel_name
from fa4opt.spec import Labels
from fa4opt.trace.decode import decode_ends
from fa4opt.trace.probing import read_binary
from fa4opt.workloads import parse_workload
from tests.conftest import FAST
from tests.foreign import ADDRESS, UPSTREAM, binary_of, check_splice, loop_sites
from tests.specialized import specialized_cubin
from tests.walker import Spliced, noting_moves

SOURCE = """
#include <cstdio>
extern "C" __global__ void divide(float *p, int n) {
  __shared__ float s[32];
  _Pragma("unroll 1") for (int i = 0; i < n; i++) {
    s[threadIdx.x] = p[i];
    __syncthreads();
    p[i + threadIdx.x] = p[i + 1] / s[31 - threadIdx.x] + p[i + 2] * p[i + 3];
  }
}
extern "C" __global__ void divide_not(float *p, int n) {
  switch (n) {
    case 0: p[1] = p[3] * 2; break;
    case 1: p[2] = sinf(p[9]); break;
    case 2: p[7] += 1; break;
    case 3: p[5] = p[6] + p[8]; break;
    case 4: p[11] = 3; break;
    case 5: p[12] = p[0]; break;
  }
  __syncthreads();
  p[threadIdx.x] += 1;
}
extern "C" __global__ void talk(int n) { printf("%d", n); }
"""


def test_upstream_on_hopper_is_read_and_spliced_at_its_most_crowded_head_size(builder):
    workload = parse_workload("b8s8192d256")
    config = UPSTREAM.default(workload)
    binary = read_binary(builder.build(UPSTREAM, workload, config), UPSTREAM)
    producer, consumer = inspect(binary).roles
    assert (producer.name, producer.warps, consumer.name) == ("producer", (0, 1, 2, 3), "consumer")
    names = {binary.program.sites[stretch.start].name for stretch in consumer.main_loop}
    assert names >= {"wait K", "wait V", "wait QK", "wait PV"}
    assert consumer.pipes["tensor"] == 2 * 64 * config["tile_n"] * 256 / 2048
    assert not any(site.unprobed for site in binary.program.sites.values())
    assert binary.spare.crowded
    assert loop_sites(binary) <= check_splice(binary)


def hopper_binary(kernel, builder, shape, change):
    return read_binary(
        builder.build(kernel, parse_workload(shape), kernel.info.plain | change), kernel
    )


def test_a_full_consumer_gets_the_producers_spare_registers_and_its_own_tile_id(kernel, builder):
    change = FAST | {"lazy_max": True, "early_exps": 40, "cluster": 2}
    binary = hopper_binary(kernel, builder, "b8s8192", change)
    assert [role.registers for role in binary.program.roles] == [32, 232]
    assert [region.registers for region in binary.regions] == [24, 240]
    assert binary.in_cluster and all(map(binary.spare.unused, binary.regions))
    assert loop_sites(binary) <= check_splice(binary)


def test_borrowed_registers_are_given_back_in_time(kernel, builder):
    change = FAST | {"lazy_max": True, "early_exps": 8, "tile_m": 192}
    binary = hopper_binary(kernel, builder, "b4s8192h32d64", change)
    assert not binary.spare.unused(binary.regions[1])
    assert loop_sites(binary) <= check_splice(binary)


def test_an_exit_probe_spares_the_operands_of_the_last_stores():
    binary, checked = binary_of("triton"), 0
    for at in (at for at, each in binary.code.items() if each.name == "EXIT"):
        free = binary.spare.at_exit(at, binary.cubin.registers)
        if (last := binary.code[at - 16]).name == "STG" and not signalled(last.word):
            address = int(re.search(r"\[R(\d+)\.64", last.operands)[1])
            assert address not in free
            checked += 1
    assert checked


def test_a_role_that_asks_for_its_registers_again_is_still_one_role():
    lines = [
        ("P0", "BRA", "`", 0x40),
        *[("", "USETMAXREG.TRY_ALLOC.CTAPOOL", "UP0, 0xe8", None)] * 2,
        ("", "EXIT", "", None),
        ("", "USETMAXREG.TRY_ALLOC.CTAPOOL", "UP0, 0xe8", None),
        ("", "EXIT", "", None),
    ]
    code = {16 * n: Instruction(16 * n, 0, *line, None, ()) for n, line in enumerate(lines)}
    regions = find_regions(code, flow_graph(code), 168)
    assert [sorted(region.offsets) for region in regions] == [[0x10, 0x20, 0x30], [0x40, 0x50]]


def test_a_triton_kernel_is_one_role_with_a_main_loop():
    binary = binary_of("triton")
    (role,) = inspect(binary).roles
    assert {"QK", "PV", "exp", "load"} <= {name for each in role.main_loop for name in each.does}
    assert role.pipes["tensor"] == 2 * 64 * 64 * 64 / 2048
    assert "wait load" in {site.name for site in role.waits}
    assert {each.start for each in role.main_loop} <= check_splice(binary)


def test_probes_in_a_loop_do_not_wait_for_its_asynchronous_copies():
    binary = binary_of("triton")
    (board,) = copy_scoreboards(binary.code)
    layout = Layout(grid=(1, 1, 1), block=(128, 1, 1))

    def waiting(sites):
        code = disassemble(splice(binary, sites, layout, 0)).values()
        return sum(wait_mask(each.word) >> board & 1 for each in code)

    assert waiting(loop_sites(binary)) == waiting([])


def test_the_walk_notices_a_probe_that_takes_a_live_register(monkeypatch):
    binary = binary_of("triton")
    product = next(each for each in binary.code.values() if each.name == "HGMMA")
    first = int(product.operands.partition(",")[0][1:])
    taken = [Temporaries(first, first + 2, borrowed=True)]
    assert binary.program.sites
    monkeypatch.setattr(binary.spare, "temporaries", lambda *_: taken)
    with pytest.raises(AssertionError, match="a probe overwrote an operand"):
        check_splice(binary)


def assembled(folder, arch, name="ptxas-blackwell"):
    """A kernel with two jump tables, which the assembler lays out in the opposite order."""
    (package,) = find_spec("triton").submodule_search_locations
    if not (ptxas := Path(package, "backends", "nvidia", "bin", name)).exists():
        pytest.skip(f"this Triton has no {name}")

    uniform = "" if arch == "sm_90a" else ".uni"

    def switch(label, index, cases, then):
        names = [f"{label}{n}" for n in range(cases)]
        bodies = (
            f"{case}: st.volatile.global.u32 [%d+{4 * n}], {index}; bra {then};"
            for n, case in enumerate(names)
        )
        table = f"{label}_: .branchtargets {', '.join(names)}; brx.idx{uniform} {index}, {label}_;"
        return f"{label}: {table} {' '.join(bodies)}"

    # On Hopper only an index that may differ between threads makes a table.
    read = "ld.volatile.global.v2.u32 {%a, %b}, [%d];" if arch == "sm_90a" else ""
    (folder / "k.ptx").write_text(
        f".version 8.7\n.target {arch}\n.address_size 64\n"
        ".visible .entry k(.param .u64 p, .param .u32 a, .param .u32 b) {"
        ".reg .b32 %a, %b; .reg .b64 %d;"
        "ld.param.u64 %d, [p]; ld.param.u32 %a, [a]; ld.param.u32 %b, [b];"
        f"{read} bra EARLY; {switch('LATE', '%a', 3, 'END')} {switch('EARLY', '%b', 4, 'LATE')}"
        "END: bar.sync 0; ret; }"
    )
    subprocess.run([ptxas, f"-arch={arch}", "k.ptx", "-o", "k.cubin"], cwd=folder, check=True)
    return Binary(Cubin.read(folder / "k.cubin"), Labels())


@pytest.mark.parametrize(("arch", "jump"), [("sm_90a", "BRX"), ("sm_100a", "BRXU")])
def test_jump_tables_are_moved_in_whatever_order_they_lie(tmp_path, arch, jump):
    binary = assembled(tmp_path, arch)
    assert [len(each.table) for each in binary.code.values() if each.name == jump] == [4, 3]
    assert binary.cubin.registers < 16 and binary.roomy.registers == 32
    assert set(binary.program.sites) <= check_splice(binary)


def test_a_cubin_from_cuda_12_is_spliced_and_keeps_its_format(tmp_path):
    binary = assembled(tmp_path, "sm_90a", "ptxas")
    if not binary.cubin.old_arch:
        pytest.skip("this Triton has no assembler from CUDA 12")
    assert binary.target.name == "sm_90a" and obstacle(binary) is None
    assert set(binary.program.sites) <= check_splice(binary)
    spliced = splice(binary, [], Layout(grid=(1, 1, 1), block=(32, 1, 1)), 0)
    assert spliced.data[:24] == binary.cubin.data[:24]


def test_roles_that_reallocate_their_registers_are_followed_to_their_ends():
    binary = Binary(specialized_cubin(), Labels())
    roles = {role.name: role for role in binary.program.roles}
    assert {name: role.registers for name, role in roles.items()} == {
        "producer": 40,
        "consumer A": 232,
        "consumer B": 232,
    }
    assert all(role.computes(role.loops[0]) == (n != "producer") for n, role in roles.items())
    assert loop_sites(binary) <= check_splice(binary, launches=2)


def test_barriers_with_no_labels_are_named_by_what_they_guard():
    labelled = binary_of("hopper")
    guessed = Binary(labelled.cubin, Labels()).program.sites
    for name in ("wait K", "wait V", "wait K slot", "wait V slot", "wait QK", "wait PV"):
        sites = [site.id for site in labelled.program.sites.values() if site.name == name]
        assert {guessed[site].name for site in sites} == {name}


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        (
            "_ZN7cutlass13device_kernelIN5flash11enable_sm90INS1_11FastAttnFwdILi2EEEEEEvNT_6ParamsE",
            "FastAttnFwd",
        ),
        ("void cutlass::device_kernel<a::enable_sm90_or_later<a::Fwd<2> > >(a::Params)", "Fwd"),
        ("void at::(anonymous namespace)::copy<float, 4>(float*)", "copy"),
        ("_Z3add6Params", "add"),
        ("triton_tem_fused_0", "triton_tem_fused_0"),
    ],
)
def test_a_cpp_kernel_goes_by_its_own_name_and_not_its_launchers(symbol, name):
    assert kernel_name(symbol) == name


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("nvcc")
    (folder / "k.cu").write_text(SOURCE)
    subprocess.run(["nvcc", "-cubin", "-arch=sm_100a", "k.cu"], cwd=folder, check=True)
    return folder / "k.cubin"


@pytest.mark.parametrize(("name", "jump"), [("divide", "RET"), ("divide_not", "BRX")])
def test_one_kernel_of_several_is_spliced_and_the_others_are_left_alone(several, name, jump):
    binary = Binary(Cubin.read(several, name), Labels())
    assert jump in {each.name for each in binary.code.values()}
    assert set(binary.program.sites) <= check_splice(binary)
    data = splice(binary, [], Layout(grid=(1, 1, 1), block=(32, 1, 1)), 0).data
    for other in {"divide", "divide_not", "talk"} - {name}:
        before, after = Cubin.read(several, other), Cubin(data, pattern=other)
        assert (after.code, after.registers) == (before.code, before.registers)
        assert after.jump_targets == before.jump_targets


@pytest.mark.parametrize(("outer", "stamped"), [(False, [0, 1, 2, 3]), (True, [0, 3])])
def test_entry_and_exit_probes_find_each_warps_header_by_themselves(several, outer, stamped):
    binary = Binary(Cubin.read(several, "divide"), Labels())
    layout = Layout(grid=(2, 3, 2), block=(128, 1, 1), outer_warps=outer)
    with noting_moves():
        spliced = Spliced(binary, splice_ends(binary, layout, ADDRESS))
    spliced.check_kept()
    buffer = spliced.launch(layout.grid, layout.block, ADDRESS, layout.size, random.Random(0))
    assert decode_ends(buffer, layout, 100).ctas["sm"].tolist() == list(range(12))
    assert np.flatnonzero(buffer.view(HEADER)["exit_ns"][:4]).tolist() == stamped


def test_the_walk_notices_hoppers_zero_register_on_blackwell(several, monkeypatch):
    binary = Binary(Cubin.read(several, "divide"), Labels())
    monkeypatch.setattr(Arch, "zero_uniform", 63)
    with pytest.raises(AssertionError, match="reads what no probe left"):
        check_splice(binary)


def test_a_pattern_must_pick_one_kernel(several):
    assert Cubin.read(several, "_n.t$").kernel == Cubin.read(several, "#2").kernel == "divide_not"
    for pattern, complaint in {
        None: "holds 3 kernels; pick one with -k REGEX: divide, divide_not, talk",
        "^div": "holds 2 kernels that match",
        "gemm": "no kernel of .* matches 'gemm'; it holds: divide",
        "(": "not a regular expression",
    }.items():
        with pytest.raises(BadInput, match=complaint):
            Cubin.read(several, pattern)


def test_a_kernel_that_cannot_be_spliced_is_inspected_with_the_reason(several, inline_cli):
    cli = inline_cli
    found = cli.json("inspect", several, "-k", "talk")
    assert (found["kernel"], found["arch"], len(found["roles"])) == ("talk", "sm_100a", 1)
    assert "whose target cannot be followed" in found["unspliceable"]
    with pytest.raises(BadInput, match=found["unspliceable"]):
        write_spliced(Binary(Cubin.read(several, "talk"), Labels()), cli.folder / "out")
    assert not any(cli.folder.iterdir())
