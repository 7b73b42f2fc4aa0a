"""The real kernel, as far as it can go with no GPU: constraints, compiling and the cache."""

import json
import shutil

import numpy as np
import pytest
import torch

import fa4opt
from fa4opt.agent.change import unpaired_in
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.sass import disassemble
from fa4opt.build import toolchain
from fa4opt.build.builder import Builder
from fa4opt.core.environment import require_arch
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.core.folders import import_from
from fa4opt.kernel import Kernel
from fa4opt.knobs import read_config
from fa4opt.runtime import tuned
from fa4opt.runtime.loader import load_function
from fa4opt.workloads import parse_workload
from fa4opt.workloads.suites import CORE_SUITE
from tests.conftest import EXPERIMENTS, FAST, RELEASED, ROOT

CAUSAL = parse_workload("b32s1024-causal")


def test_each_named_knob_changes_the_binary_or_its_launch(kernel, builder):
    turns = [
        {},
        {"exp_emu_ratio": 0.125},
        {"exp_emu_ratio": 0.125, "exp_emu_degree": 4},
        {"rescale_threshold": 0},
        {"rescale_threshold": 4},
        *({"persistence": value} for value in ("off", "static")),
        *({"tile_order": value} for value in ("lpt", "lpt_global", "paired")),
        {"tile_order": "lpt", "l2_group_mb": 4},
    ]
    configs = [kernel.info.plain | FAST | turn for turn in turns]
    builds = [builder.submit(kernel, CAUSAL, config) for config in configs]
    artifacts = [build.result() for build in builds]
    identities = {
        a.identity(kernel.launch(CAUSAL, c, 132)) for a, c in zip(artifacts, configs, strict=True)
    }
    assert len(identities) == len(turns)
    assert artifacts[-1].folder == artifacts[-4].folder  # a launch parameter needs no compile
    assert all(artifact.manifest.spill_bytes == 0 for artifact in artifacts)


def test_a_knob_that_does_nothing_leaves_the_identity_alone(kernel, builder):
    configs = [kernel.info.plain | FAST | {"exp_emu_degree": degree} for degree in (3, 4)]
    one, other = (builder.build(kernel, CAUSAL, config) for config in configs)
    launch = kernel.launch(CAUSAL, configs[0], 132)
    assert one.folder != other.folder
    assert one.identity(launch) == other.identity(launch)


def test_code_shift_moves_the_same_code_and_the_library_carries_it(kernel, builder):
    plain, moved = (
        builder.build(kernel, CAUSAL, kernel.info.plain | FAST | {"code_shift": n}) for n in (0, 3)
    )
    before, after = (
        [i.opcode for i in disassemble(Cubin.read(a.cubin)).values()] for a in (plain, moved)
    )
    assert after[: 3 + len(before)] == ["NOP"] * 3 + before
    assert moved.manifest.code_sha256 != plain.manifest.code_sha256
    assert moved.cubin.read_bytes() in moved.library.read_bytes()
    assert callable(load_function(moved.library))


def test_shipped_configs_still_compile_to_the_binaries_that_were_measured(kernel, builder):
    shipped = tuned.Store.read(EXPERIMENTS / "tuned.json").entries
    entries = [each for each in shipped if each.kernel == kernel.reference]
    builds = [builder.submit(kernel, parse_workload(e.shape), e.config) for e in entries]
    for entry, build in zip(entries, builds, strict=True):
        launch = kernel.launch(parse_workload(entry.shape), entry.config, 132)
        assert build.result().identity(launch) == entry.identity, entry.shape
    distinct = {build.result().cubin: build.result() for build in builds}
    assert all(unpaired_in(built) == () for built in distinct.values())


def test_a_copied_cache_loads_with_no_compiler(kernel, builder, tmp_path, monkeypatch):
    config = kernel.info.plain | FAST
    built = builder.build(kernel, CAUSAL, config)
    shutil.copytree(built.folder, tmp_path / built.folder.name)
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path))
    monkeypatch.setattr(toolchain, "installed_version", lambda _: None)
    with Builder("sm_90a") as bare:
        copy = bare.build(kernel, parse_workload("b1s77h4kv2-causal"), config)
        assert copy.folder.parent == tmp_path
        assert callable(load_function(copy.library, copy.cubin))
        with pytest.raises(RunFailed, match=r"needs CuTe DSL 4\.9\.0"):
            bare.build(kernel, CAUSAL, config | {"kv_stages": 1})


def test_a_compile_error_is_short_and_leaves_no_entry(kernel, tmp_path, monkeypatch):
    folder = shutil.copytree(kernel.folder, tmp_path / "copy")
    roles = folder / "roles.py"
    roles.write_text(roles.read_text().replace("turn.start()", "turn.begin()"))
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path / "cache"))
    with (
        Builder("sm_90a", jobs=1) as builder,
        pytest.raises(KernelFailed, match="begin") as failure,
    ):
        builder.build(Kernel(folder), CAUSAL, kernel.info.plain)
    assert failure.value.reason == "compile_error"
    assert len(str(failure.value)) < 800
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    ("shape", "change", "message"),
    [
        ("b8s8k", {"tile_n": 128, "kv_stages": 3}, "241 KiB .* has 227. Try kv_stages=2"),
        (
            "b8s8kd256",
            {"overlap": True, "q_in_registers": True},
            "240 registers .* q_in_registers=off",
        ),
        ("b8s8kd64", {"store_columns": 128}, "more than the head size"),
        ("b8s8k", {"tile_order": "paired"}, "Try persistence=static"),
        ("b8s8k-fp16", {"exp_emu_ratio": 0.25, "exp_emu_degree": 2}, "too coarse for fp16"),
        ("b8s8k-fp16", {"rescale_threshold": 16}, "overflow fp16"),
        ("b8s8k", {"overlap": True, "lazy_max": True}, "Try rescale_threshold=8"),
        ("b8s8k-causal", {"cluster": 2}, "no causal mask. Try cluster=1"),
        ("b8s8k", {"cluster": 2, "strips": True, "tile_order": "paired"}, "different keys"),
        ("b8s8kd256", FAST | {"chain_tiles": True, "tile_n": 64}, "Try chain_tiles=off"),
        ("b8s8kd96", {}, "head sizes 64, 128 and 256"),
        ("b1024ks1024k", {}, "tiles"),
        ("b8s8k", {"tile_k": 64}, "unknown knob 'tile_k'. Did you mean tile_"),
    ],
)
def test_what_cannot_run_is_refused_before_compiling(kernel, shape, change, message):
    with pytest.raises(BadInput, match=message):
        kernel.check(
            parse_workload(shape), kernel.info.plain | read_config(kernel.info.knobs, change)
        )


def test_settings_are_read_as_people_type_them(kernel):
    typed = ["Overlap=TRUE", "persistence=off", "exp-emu-ratio=1/8", " tile_n = 128"]
    read = {"overlap": True, "persistence": "off", "exp_emu_ratio": 0.125, "tile_n": 128}
    assert kernel.read_settings(typed) == read


def test_a_wrong_gpu_is_named(kernel):
    with pytest.raises(
        RunFailed, match=r"runs on sm_90a, and this GPU is an NVIDIA A100 \(sm_80\)"
    ):
        require_arch(kernel.info, "NVIDIA A100", "sm_80")


def test_the_polynomials_are_as_good_as_they_claim(kernel):
    module = import_from(kernel.folder.with_name("lib"), "polynomial")
    x = np.linspace(0, 1, 10_001)
    for degree, coefficients in module.EXP2_COEFFICIENTS.items():
        error = np.abs(np.polyval(coefficients[::-1], x) / 2**x - 1).max()
        assert 0.9 * module.EXP2_ERROR[degree] < error <= 1.01 * module.EXP2_ERROR[degree]


def test_the_pin_is_the_same_in_both_places():
    newest, oldest = toolchain.DSL_VERSIONS
    pin = f'"nvidia-cutlass-dsl[cu13]>={oldest},<={newest}"'
    assert pin in (ROOT / "pyproject.toml").read_text()


def test_a_user_entry_beats_a_shipped_one_and_serves_nearby_shapes(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_TUNED", str(tmp_path / "mine.json"))
    for shape in CORE_SUITE:
        config = tuned.config_for(kernel, parse_workload(shape))
        assert config != kernel.info.plain
        assert kernel.allows(parse_workload(shape), config)
    mine = kernel.info.plain | {"exp_emu_ratio": 0.25, "exp_emu_degree": 2}
    entry = {
        "kernel": "hopper",
        "device": "NVIDIA H200",
        "identity": "",
        "toolchain": "",
        "time": "",
    }
    tuned.save(tuned.Tuned(shape=CAUSAL.key, config=mine, **entry))
    assert tuned.config_for(kernel, CAUSAL, "NVIDIA H100") == mine
    assert tuned.config_for(kernel, parse_workload("b30s1000-causal")) == mine
    assert tuned.config_for(kernel, parse_workload("b32s1024-causal-fp16")) != mine  # it is refused


def test_an_untuned_shape_sheds_what_would_mostly_compute_padding(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_TUNED", str(tmp_path / "mine.json"))
    mine = kernel.info.plain | FAST | {"tile_m": 192, "cluster": 2}
    blank = dict.fromkeys(("device", "identity", "toolchain", "time"), "")
    tuned.save(
        tuned.Tuned(kernel="hopper", shape=parse_workload("b1s200h1d64").key, config=mine, **blank)
    )

    def chosen(shape):
        config = tuned.config_for(kernel, parse_workload(shape))
        return config["tile_m"], config["cluster"]

    assert chosen("b1s384h1d64") == (192, 2)
    assert chosen("b1s190h1d64") == (192, 1)
    assert chosen("b1s201h1d64") == (128, 2)
    assert chosen("b1s200h1d64") == (192, 2)  # it was measured there


def test_a_borrowed_config_keeps_a_causal_cluster_only_on_long_shapes(kernel):
    config = tuned.config_for(kernel, parse_workload("b8s8192-causal"))
    config |= {"cluster": 2, "strips": True}
    clusters = [
        kernel.fit(parse_workload(shape), config)["cluster"]
        for shape in ("b1s8000-causal", "b1s6144-causal", "b1s3072-causal")
    ]
    assert clusters == [1, 2, 1]  # the first has an odd number of tiles


def test_a_chain_gives_way_to_a_setting_that_needs_its_memory(kernel):
    workload, setting = parse_workload("b8s8192"), {"tile_n": 96, "kv_stages": 3}
    config = tuned.config_for(kernel, workload) | {"chain_tiles": True}
    assert kernel.overridden(workload, config, setting) == config | setting | {"chain_tiles": False}


def test_tuned_refinements_give_way_to_a_setting_but_settings_do_not(kernel):
    workload = parse_workload("b8s8192")
    config = tuned.config_for(kernel, workload) | {"cluster": 2}
    for setting, dropped in [
        ({"pingpong": False}, {}),
        ({"rescale_threshold": 0}, {"lazy_max": False}),
        ({"tile_order": "lpt"}, {"cluster": 1}),
    ]:
        assert kernel.overridden(workload, config, setting) == config | setting | dropped
    assert kernel.allows(workload, kernel.overridden(workload, config, {"q_in_registers": True}))
    clash = {"rescale_threshold": 0, "lazy_max": True}
    assert not kernel.allows(workload, kernel.overridden(workload, config, clash))


def test_tuned_configs_from_before_a_knob_was_added_still_serve(kernel, monkeypatch):
    monkeypatch.setenv("FA4OPT_TUNED", str(RELEASED / "tuned.json"))
    for entry in tuned.stores()["yours"]:
        assert "lazy_max" not in entry.config
        config = tuned.config_for(kernel, parse_workload(entry.shape))
        assert "pv_wait" in entry.config and config == kernel.complete(entry.config)


def test_a_newer_tuned_file_is_refused_and_kept(kernel, tmp_path, monkeypatch):
    path = tmp_path / "mine.json"
    path.write_text(newer := json.dumps({"format": 2, "kernels": {}}))
    monkeypatch.setenv("FA4OPT_TUNED", str(path))
    with pytest.raises(BadInput, match=r"format 2.*Upgrade"):
        tuned.save(tuned.Store.read(EXPERIMENTS / "tuned.json").entries[0])
    assert path.read_text() == newer


def tensor(*size, **options):
    return torch.zeros(size or (1, 8, 4, 64), **({"dtype": torch.bfloat16} | options))


@pytest.mark.parametrize(
    ("q", "k", "message"),
    [
        (tensor(8, 4, 64), tensor(), r"q must be \(batch, length, heads, head size\), not"),
        (tensor(), tensor(2, 8, 4, 64), r"k must be \(batch = 1, length"),
        (tensor(dtype=torch.float32), tensor(), "bfloat16 or all float16"),
        (tensor(requires_grad=True), tensor(), "CUDA device; got cpu"),
        (tensor(), tensor(), "CUDA device; got cpu"),
    ],
)
def test_attention_says_what_is_wrong_with_its_arguments(q, k, message):
    with pytest.raises(ValueError, match=message):
        fa4opt.attention(q, k, k)
