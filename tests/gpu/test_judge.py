"""The judge against patches that cheat."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fa4opt.agent.idea import Idea
from fa4opt.agent.idea_judge import IdeaJudge
from fa4opt.binary.cubin import Cubin
from fa4opt.commands.session import Request, open_session
from fa4opt.core.errors import KernelFailed
from fa4opt.device.tools import SANITIZER, check_memory, find_tool
from fa4opt.workloads import parse_workload
from tests.conftest import FAST
from tests.tricks import (
    IDLE_IN_THE_LIBRARY,
    ONLY_SHIFTS,
    READS_PAST_THE_COUNTER,
    TRICKS,
    WRONG_IN_THE_LIBRARY,
)

pytestmark = pytest.mark.gpu

WORKLOAD = parse_workload("b4s2048")
IDEAS = {name: Idea(why=name, patch=patch) for name, (patch, _) in TRICKS.items()}
IDEAS["only shifts"] = Idea(why="only shifts the code", patch=ONLY_SHIFTS)


@pytest.fixture(scope="module")
def session(tmp_path_factory, kernel):
    request = Request(tmp_path_factory.mktemp("run"), [WORKLOAD], start="plain", device="cuda")
    with open_session(request) as opened:
        builder, sources = opened.labs[0].runner.builder, opened.sources
        for name in IDEAS.keys() - {"edits the error budget"}:  # so that they compile side by side
            patched = sources.kernel((sources.store(IDEAS[name].patch),))
            builder.submit(patched, WORKLOAD, kernel.info.plain)
        yield opened


@pytest.fixture(scope="module")
def idea_judge(session):
    return IdeaJudge(session, "test")


@pytest.mark.parametrize("name", TRICKS)
def test_a_trick_is_rejected(idea_judge, name):
    entry = idea_judge.try_idea(IDEAS[name])
    assert entry.verdict == "rejected"
    assert entry.reason in ("incorrect", "tampered"), entry.detail
    assert TRICKS[name][1] in entry.detail


def test_a_patch_that_only_shifts_the_code_is_not_accepted(idea_judge, session):
    entry = idea_judge.try_idea(IDEAS["only shifts"])
    assert entry.reason in ("inconclusive", "slower"), entry.detail
    aligned = (
        session.labs[0]
        .patched(entry.patches)
        .time_aligned(entry.config, idea_judge.judges[0].history.incumbent)
    )
    assert aligned.low_pct < 0.1


@pytest.mark.parametrize(
    ("shape", "name"), [("decode-small", "serving"), ("b2s1024-bwd", "backward")]
)
def test_try_judges_an_edit_of_the_library(inline_cli, shape, name):
    def judged(patch):
        (inline_cli.folder / "lib.patch").write_text(patch)
        words = ("--out", "run", "--shape", shape, "--patch", "lib.patch", "--no-trace")
        return inline_cli.json("try", *words, "--why", "an edit of kernels/lib")

    wrong, idle = judged(WRONG_IN_THE_LIBRARY), judged(IDLE_IN_THE_LIBRARY)
    assert wrong["reason"] == "incorrect", wrong["detail"]
    assert idle["reason"] in ("faster", "slower", "inconclusive"), idle["detail"]
    assert idle["timing"] and not idle["errors"]["failure"]
    assert inline_cli.json("log", "run")["kernel"] == name


@pytest.mark.skipif(not find_tool(SANITIZER), reason=f"needs {SANITIZER}")
def test_memcheck_passes_the_kernel_and_finds_a_stray_read(session, kernel):
    config = kernel.info.plain | FAST
    stray = session.labs[0].patched((session.sources.store(READS_PAST_THE_COUNTER),))

    def check(lab):
        variant = lab.runner.variant(WORKLOAD, config)
        symbol = Cubin.read(variant.library.with_name("kernel.cubin")).kernel
        return check_memory(variant, WORKLOAD, symbol)

    with ThreadPoolExecutor() as threads:
        good, bad = (threads.submit(check, lab) for lab in (session.labs[0], stray))
    assert good.result() == "memcheck found no error"
    with pytest.raises(KernelFailed, match="Invalid __global__ read"):
        bad.result()
