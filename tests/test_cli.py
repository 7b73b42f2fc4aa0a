import subprocess
import sys
import time

import pytest
from typer.main import get_command

from fa4opt.cli import JOBS, app
from fa4opt.cli.options import seconds
from fa4opt.core.environment import sign_of_gpu
from fa4opt.trace.file import load_trace
from tests.conftest import RELEASED, ROOT, TRACES

PLAIN, TUNED = (TRACES / f"b8s8192-{name}.fa4trace" for name in ("plain", "tuned"))
RECORDED = ("--device", "recorded")
no_gpu = pytest.mark.skipif(bool(sign_of_gpu()), reason="tests a machine with no GPU")


@pytest.mark.timed
def test_help_answers_in_half_a_second_and_imports_nothing_heavy(cli):
    def once():
        start = time.perf_counter()
        assert "trace" in cli("--help").stdout
        return time.perf_counter() - start

    assert min(once() for _ in range(3)) < 0.5
    code = (
        "import sys, fa4opt.cli; print({'torch', 'numpy', 'cutlass', 'optuna'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


@no_gpu
def test_with_no_gpu_search_and_trace_replay_under_a_banner(inline_cli):
    found = inline_cli.json("search", "--trials", 12, "--out", "run")
    assert (found["source"], found["run"], len(found["results"])) == ("recorded", "run", 3)
    assert all(result["speedup"] > 1.2 and result["config"] for result in found["results"])
    assert {e["verdict"] for e in inline_cli.json("log", "run")["entries"]} == {
        "baseline",
        "accepted",
        "rejected",
    }
    traced = inline_cli.json("trace", "--shape", "b8s8k", "-o", "t.fa4trace")
    assert (traced["source"], traced["path"]) == ("recorded", "t.fa4trace")
    assert {"overhead_pct", "bit_identical", "dropped"} <= traced["fidelity"].keys()
    for words in (
        ["search", "--trials", 12, "--out", "run"],
        ["log", "run"],
        ["show", "t.fa4trace"],
    ):
        assert "RECORDED on an NVIDIA H100" in inline_cli(*words).stdout
    assert "95% interval" in inline_cli("log", "run").stdout


@no_gpu
@pytest.mark.parametrize(
    ("words", "environment", "cause"),
    [
        (["search"], {"CUDA_VISIBLE_DEVICES": "0"}, "CUDA_VISIBLE_DEVICES is set"),
        (["trace"], {"SLURM_JOB_ID": "1"}, "Slurm"),
        (["search", "--device", "cuda"], {}, "GPU cannot be used"),
        (["trace", "--device", "cuda"], {}, "GPU cannot be used"),
    ],
    ids=range(4),
)
def test_replay_never_hides_a_broken_set_up(inline_cli, words, environment, cause):
    assert cause in inline_cli.error(*words, "--shape", "b8s8192", status=1, **environment)
    assert not list(inline_cli.folder.iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["trace", "--shape", "b8x"], "bad shape 'b8x'"),
        (["build", "--shape", "b8s8k", "--set", "tile=3"], "unknown knob 'tile'"),
        (["build", "--shape", "b8s8k", "--set", "kv_stages=4"], "KiB of shared memory"),
        (["build", "--shape", "b8s8k", "--set", "overlap"], "write knob=value"),
        (["build", "--shape", "b8s8k", "--arch", "sm_80"], "is for sm_90a, not sm_80"),
        (["build", "--shape", "b8s8k", "--kernel", "../x"], "unknown kernel"),
        (["show", "gone.fa4trace"], "gone.fa4trace: No such file"),
        (["inspect", "gone.cubin"], "gone.cubin: No such file"),
        (["search", "--shapes", "gone.csv"], "gone.csv: No such file"),
        (["log", "gone"], "does not exist"),
        (["search", "--time", "soon"], "duration 'soon'"),
        (["search", "--shape", "b3s99", *RECORDED], "recorded shapes are: b16s2048"),
        (["trace", "--shape", "b8s8k", "--set", "kv_stages=1", *RECORDED], "The recordings are"),
        (["trace", "--shape", "b8s8k", "-o", ".", *RECORDED], "it is a folder"),
        (["trace", "--shape", "b8s8k", "--launches", "2"], "add -- COMMAND"),
        (["search", "--steps", "10"], "are for --endpoint"),
        (["agent", "--out", "run", "--tokens", "5", "--", "true"], "are for --endpoint"),
        (["show", TUNED, "--sm", "999"], "no events of SM 999"),
        (["show", TUNED, "--role", "boss"], "no role 'boss'"),
        (["show", TUNED, "--window", "9:1"], "cannot read the window"),
        (["show", TUNED, "--export", TUNED], "would be overwritten"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(inline_cli, words, cause):
    assert cause in inline_cli.error(*words)
    assert not list(inline_cli.folder.iterdir())


@pytest.mark.parametrize("path", sorted(TRACES.rglob("*.fa4trace")), ids=lambda path: path.stem)
def test_a_summary_fits_80_by_40_and_reads_without_colour(inline_cli, path):
    screen = inline_cli("show", path).stdout
    assert len(screen.splitlines()) < 40
    assert max(map(len, screen.splitlines())) <= 80
    lanes = load_trace(path).header.lane_names().values()
    for lane in lanes:  # in the timeline, and in the table if it loops over blocks of keys
        assert screen.count(f"\n{lane} ") >= (1 if lane in ("scheduler", "Q loader") else 2)
    one_role = path.stem in ("triton", "flash-attention-2")
    roles = ("warp", "exp") if one_role else ("producer", "consumer 2", "softmax")
    if "scheduler" in lanes:
        roles = ("K loader", "V loader", "consumer", "softmax")
    assert all(text in screen for text in (*roles, "iteration", "dropped", "1. "))


def test_more_width_and_selections_change_the_timeline(inline_cli):
    def row(*words, **environment):
        screen = inline_cli("show", TUNED, *words, **environment).stdout
        return next(line for line in screen.splitlines() if line.startswith("consumer 1"))

    assert len(row(COLUMNS="160")) == 160
    trace = load_trace(TUNED)
    cta = trace.sampled_ctas()[0]
    views = {row(), row("--sm", trace.ctas["sm"][cta]), row("--cta", cta), row("--window", "0:9")}
    assert len(views) == 4
    assert "\nproducer" not in inline_cli("show", TUNED, "--role", "consumer").stdout
    assert inline_cli("show", TUNED, "--grid", "--all").stdout.count("\nSM ") == 132


def test_advice_that_the_kernel_would_refuse_is_not_shown(inline_cli):
    old = RELEASED / "b8s8192.fa4trace"
    assert {"tile_n": 160} in [advice.change for advice in load_trace(old).header.advice]
    shown = [
        s["change"] for f in inline_cli.json("show", old)["findings"] for s in f["suggestions"]
    ]
    assert {"store_columns": 128} in shown
    assert {"tile_n": 160} not in shown


def test_diff_fits_a_screen_and_says_where_the_time_went(inline_cli):
    lines = inline_cli("diff", PLAIN, TUNED).stdout.splitlines()
    assert len(lines) < 40
    assert max(map(len, lines)) <= 80
    assert any("B is faster" in line for line in lines)
    found = inline_cli.json("diff", PLAIN, TUNED)
    assert found["delta_pct"] < -30
    assert [role["name"] for role in found["roles"]] == ["producer", "consumer"]


def test_shapes_knobs_and_doctor(inline_cli):
    (shape,) = inline_cli.json("shapes", "b2s1kh8kv2-causal", "B2S1024KV2H8-CAUSAL")["shapes"]
    expected = {
        "batch": 2,
        "seqlen_q": 1024,
        "seqlen_k": 1024,
        "heads": 8,
        "kv_heads": 2,
        "calls": 2,
    }
    assert shape.items() >= (expected | {"head_dim": 128, "causal": True, "dtype": "bf16"}).items()
    assert "tile_order = linear* lpt lpt_global paired" in inline_cli("knobs").stdout
    checks = {check["name"]: check["ok"] for check in inline_cli.json("doctor")["checks"]}
    assert (checks["GPU"], checks["compiler"], checks["nvdisasm"]) == (
        bool(sign_of_gpu()),
        True,
        True,
    )


def test_users_text_stays_text(inline_cli):
    cli, why = inline_cli, "[bold red]x[/] :smile: \x1b[2J"
    cli(
        "try",
        "--out",
        "run",
        "--shape",
        "b8s8k",
        "--set",
        "overlap=off",
        "--why",
        why,
        *RECORDED,
    )
    for command in ("log", "brief"):
        screen = cli(command, "run").stdout
        assert "[bold red]x[/] :smile:" in screen
        assert "\x1b" not in screen
    assert cli.json("log", "run")["entries"][-1]["why"] == why


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_that_a_library_wraps_in_its_own_error_is_still_a_stop(name, status):
    code = f"""
import signal
from fa4opt.cli.process import stoppable
signal.signal(signal.SIGINT, signal.default_int_handler)
with stoppable():
    try:
        signal.raise_signal(signal.{name})
    except BaseException:
        raise ValueError("wrapped")
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (status, b"")


def test_help_lists_every_command_under_its_job_on_one_line_of_80_columns(inline_cli):
    sections = inline_cli("--help").stdout.split("\n\n")[-len(JOBS) :]
    listed = [line for section in sections for line in section.splitlines()[1:]]
    assert [section.split(":")[0] for section in sections] == [job.title for job in JOBS]
    assert [line.split()[0] for line in listed] == list(get_command(app).commands)
    assert all(line.endswith(".") and len(line) <= 80 and "..." not in line for line in listed)


def test_durations():
    assert [seconds(text) for text in ("90s", "8H", "1h30m", "1.5 min")] == [90, 28800, 5400, 90]
