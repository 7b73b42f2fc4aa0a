"""The commands as functions, which the command line and the MCP server share."""

import inspect
import pkgutil

import pytest
from typer.testing import CliRunner

from fa4opt.cli import app
from fa4opt.commands.benchmarking import bench
from fa4opt.commands.building import build
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.device.gpu import Gpu
from fa4opt.render.building import draw_builds
from fa4opt.render.text import console
from tests import pretend


@pytest.fixture
def pretend_card(tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path / "cache"))
    pretend.install(monkeypatch)


@pytest.mark.usefixtures("pretend_card")
def test_build_builds_every_shape_and_nothing_if_one_is_refused(tmp_path):
    with pytest.raises(BadInput, match="tile_n"):
        build(["b1s64h2d64", "b1s64h2d256"], start="plain", settings=["tile_n=192"], arch="sm_90a")
    assert not list(tmp_path.glob("cache/**/*.json"))
    built = build(["b1s64h2", "b1s64h2-causal"], start="plain", arch="sm_90a")
    first, last = built.builds
    assert (first.shape[-4:], last.shape[-6:]) == ("bf16", "causal")
    assert first.code_sha256 != last.code_sha256 == built.model_dump()["code_sha256"]
    with (screen := console()).capture() as shown:
        screen.print(*draw_builds(built.builds))
    assert first.shape + " for" in shown.get() and last.shape in shown.get()


@pytest.mark.parametrize(
    "words",
    [
        "trace --shape b8s8192 --shape b32s1024-causal",
        "search --shapes a.csv --shapes=b.csv",
        "try --out run --why x --patch a.patch --patch b.patch",
        "build --shape b1s128 --variant mask.py --variant score.py",
        "shapes --model config.json --traffic a.csv --traffic b.csv",
    ],
)
def test_work_that_is_named_twice_is_refused_and_not_dropped(words):
    error = CliRunner().invoke(app, words.split()).exception
    assert isinstance(error, BadInput) and "takes one --" in str(error)


VARIANT = "--kernel hopper --from plain --set a=1 --patch p"
LOAD = "--shape b1s64 --shapes f --model m --tp 2 --page-size 0 --kv-cache-dtype fp8 --jobs 1"
LOAD += " --traffic t --max-batched-tokens 9 --max-requests 2 --step-ms 5"
RUN = "--out r --shape b1s64 --kernel hopper --from plain --device recorded --jobs 1"
SEARCH = f"search {RUN} {LOAD} --inputs i --trials 0 --time 1s --patience 0 --seed 1 --no-peers"
ENDPOINT = (
    "--endpoint http://localhost --llm m --steps 1 --step-time 1s --tokens 1 --reply-tokens 1"
)
TRACE = "--shape b1s64 -o t --level grid --counters --events 1 --max-overhead 1 --all --device cuda"
CALLS = [
    (f"trace {TRACE} {VARIANT}", "tracing.trace"),
    (f"trace {TRACE} -k k --skip 1 --launches 1 --in-graphs -- true", "tracing.trace_launches"),
    (f"whatif --shape b1s64 -o t --quick --all --device cuda {VARIANT}", "whatif.whatif"),
    ("whatif -o t --quick -k k --skip 1 --in-graphs -- true", "whatif.whatif_launch"),
    (
        "show t --stage s --role r --all --sm 0 --cta 0 --window 0:1 --grid --export e",
        "showing.show",
    ),
    ("show t --stage s --role r --all --source --depth 1", "showing.show_source"),
    ("view a b --stage s", "viewing.view"),
    ("diff a b --compare --stage s --role r", "showing.diff"),
    ("diff . .", "nights.diff_runs"),
    (f"diff --shape b1s64 {VARIANT} --stage s --device cuda --rounds 4", "tracing.diff_change"),
    ("inspect c --splice s -k k --kernel hopper", "inspecting.inspect"),
    (f"{SEARCH} --max-error 1% --ray auto", "searching.search"),
    (f"{SEARCH} --gpus 0 {ENDPOINT}", "ideas.search_with_model"),
    ("log r --accepted --last 0 --html h --csv c --optuna o --patch p", "log.log"),
    (
        f"bench {LOAD} --kernel k --from plain --set a=1 --sustained --peers a --rounds 3",
        "benchmarking.bench",
    ),
    ("tuned --recheck --out o --kernel k --jobs 1", "tuned.tuned"),
    ("tuned --shape s --kernel k", "tuned.explain"),
    (
        "record -o o --shape s --axis a --grid g --findings 0 --workers 1 --kernel k --jobs 1",
        "recording.record",
    ),
    (f"try {RUN} --set a=1 --why w --predict 0 --proposer p --no-trace", "ideas.try_ideas"),
    (f"try {RUN} --drop 0123456789 --why w --no-check-barriers --build-only", "ideas.build_ideas"),
    (f"try {RUN} --onto 1 --set a=1 --look whatif", "ideas.look_at"),
    ("brief r --shape s", "brief.brief"),
    (f"agent {RUN} --time 1s {ENDPOINT}", "ideas.agent"),
    (f"bundle -o o {LOAD} --invariant", "bundling.bundle"),
    (f"verify --against a --tolerance 0 --markdown m {LOAD} --kernel k", "verifying.verify"),
    ("cache --prune --max-mb 0", "caching.cache"),
    ("doctor --kernel k", "doctor.doctor"),
    ("shapes s --model m --tp 1 --kernel k", "shapes.shapes"),
    ("knobs --kernel k --arch a", "building.knobs"),
    (f"build --shape s {VARIANT} --arch a", "building.build"),
]


@pytest.mark.parametrize(("words", "function"), CALLS, ids=[name for _, name in CALLS])
def test_a_commands_function_takes_all_of_its_options(inline_cli, monkeypatch, words, function):
    """The command line passes them as keywords, which no type checker sees."""
    name = f"fa4opt.commands.{function}"
    signature = inspect.signature(pkgutil.resolve_name(name))

    def bind(*positional, **keywords):
        signature.bind(*positional, **keywords)
        raise RunFailed("reached")

    monkeypatch.setattr(name, bind)
    assert "reached" in inline_cli.error(*words.split(), status=1)


@pytest.mark.usefixtures("pretend_card")
def test_bench_compares_each_shape_with_the_fastest_peer_that_runs(monkeypatch):
    """The pretend card takes 0.1 ms for our plain config, 0.09 for upstream and 0.05 for cuDNN."""
    choose_peer = Gpu.choose_peer

    def no_cudnn_for_batches(gpu, name, workload):
        if name == "cudnn" and workload.batch > 1:
            raise RunFailed("no engine for this shape")
        return choose_peer(gpu, name, workload)

    monkeypatch.setattr(Gpu, "choose_peer", no_cudnn_for_batches)
    found = bench(["b1s64h2", "b2s64h2"], start="plain")
    both, one = found.rows
    assert (both.fastest_peer, one.fastest_peer) == ("cudnn", "upstream")
    assert both.against_fastest.speedup == pytest.approx(0.5, rel=0.01)
    assert one.against_fastest.speedup == pytest.approx(0.9, rel=0.01)
    assert found.geomean_speedup == pytest.approx((0.5 * 0.9) ** 0.5, rel=0.01)
    assert (one.tflops["cudnn"], one.skipped["cudnn"]) == (None, "no engine for this shape")
    assert (found.device, found.peers["upstream"]) == ("Pretend H100", "pretend")


@pytest.mark.usefixtures("pretend_card")
def test_bench_gives_no_time_for_a_kernel_that_fails_the_gate(monkeypatch):
    gate = Gpu.gate
    monkeypatch.setattr(
        Gpu, "gate", lambda *asked: [each.but(inputs_intact=False) for each in gate(*asked)]
    )
    with pytest.raises(RunFailed, match="fails the gate at b1s64h2"):
        bench(["b1s64h2"], start="plain")
