"""`try`, `brief`, `agent` and `mcp`, with scripted agents on recorded data."""

import asyncio
import json
import re
import shutil
import sys
import textwrap
import time
from types import SimpleNamespace

import pytest
from mcp import Client, StdioServerParameters

from fa4opt.agent.answer import INSTRUCTIONS, last_answer
from fa4opt.agent.brief import MAX_CHARACTERS, make_brief
from fa4opt.agent.idea import Idea, read_ideas
from fa4opt.agent.prebuild import prebuild
from fa4opt.commands import mcp
from fa4opt.commands.searching import search
from fa4opt.commands.session import Request, open_session
from fa4opt.core.environment import sign_of_gpu
from fa4opt.core.errors import BadInput
from fa4opt.judge.pool import bundled_pools
from fa4opt.judge.replay import RecordedLab
from fa4opt.knobs import changes, spell_config
from fa4opt.ledger.history import histories_by_shape
from fa4opt.ledger.run import read_run
from fa4opt.search.loop import Budget
from fa4opt.workloads import parse_workload
from tests.conftest import EXPERIMENTS, ROOT, patch_of
from tests.tricks import IDLE_IN_THE_LIBRARY, ONLY_SHIFTS, TRICKS


@pytest.fixture
def cli(small_pools, inline_cli):
    return inline_cli


NEW = ("--out", "run", "--shape", "b8s8192", "--device", "recorded")

FOLLOWS_THE_BRIEF = """
import json, os, pathlib, re, sys
brief = sys.stdin.read()
assert pathlib.Path("kernels/hopper/roles.py").exists()
assert pathlib.Path("kernels/lib/main_loop.py").exists() and "FA4OPT_API_KEY" not in os.environ
if "incumbent #0" in brief:
    knob, value = re.search(r"Try (\\w+)=(\\w+)", brief).groups()
    idea = {"why": "top finding", "set": {knob: value}, "predicted_gain_pct": 20}
    print("Let me follow the finding.", json.dumps(idea))
elif "pingpong=on: slower" not in brief:
    print(json.dumps({"set": {"pingpong": "on"}, "why": "take turns"}, indent=2))
else:
    print('{"stop": true}')
"""


def agent(cli, script, *options):
    (cli.folder / "agent.py").write_text(script)
    return cli.json("agent", *NEW, *options, "--", sys.executable, "agent.py")


def test_a_scripted_agent_reaches_an_accepted_and_a_rejected_entry_and_resumes(cli, monkeypatch):
    monkeypatch.setenv("FA4OPT_API_KEY", "made-up-key")
    assert len(agent(cli, FOLLOWS_THE_BRIEF, "--steps", 1)["steps"]) == 1
    done = agent(cli, FOLLOWS_THE_BRIEF, "--steps", 9)
    assert [(step["failure"], step["stopped"]) for step in done["steps"]] == [(None, False)] * 2 + [
        (None, True)
    ]
    assert (done["source"], done["results"][0]["changes"]) == ("recorded", {"overlap": True})
    own = [e for e in cli.json("log", "run")["entries"] if e["proposer"] == "agent"]
    assert [(e["verdict"], e["reason"]) for e in own] == [
        ("accepted", "faster"),
        ("rejected", "slower"),
    ]
    assert "Let me follow" in (cli.folder / "run/agent/step-0001/stdout.txt").read_text()
    assert '"top finding" Predicted +20%.' in cli("log", "run").stdout


@pytest.mark.parametrize(
    ("misdeed", "outcome"),
    [
        ("print('{{{ garbage \\x00')", "no JSON object"),
        ("time.sleep(30)", "no answer in 1 s"),
        ("sys.exit(3)", "status 3"),
        ("print('x' * 5_000_000)", "over 4 MiB"),
        ("print(json.dumps({'why': 'x', 'set': {'nope': 1}}))", "unknown knob"),
        ("print(json.dumps({'why': 'x', 'set': {'tile_n': 96}}))", "was not recorded"),
        ("print(json.dumps({'why': 'x', 'verdict': 'accepted'}))", "not valid"),
        (
            f"print(json.dumps({{'why': 'x', 'patch': {TRICKS['edits the error budget'][0]!r}}}))",
            "tampered",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_step_costs_one_step_and_leaves_the_run_whole(cli, misdeed, outcome):
    script = f"""
import json, os, sys, time
if "step-0001" in os.getcwd():
    {misdeed}
else:
    print(json.dumps({{"why": "overlap", "set": {{"overlap": True}}}}))
"""
    done = agent(cli, script, "--steps", 2, "--step-time", "1s" if "sleep" in misdeed else "1m")
    entries, (bad, good) = cli.json("log", "run")["entries"], done["steps"]
    assert outcome in (bad["failure"] or entries[bad["entries"][0]]["reason"])
    assert entries[good["entries"][0]]["verdict"] == "accepted"
    assert outcome in (cli.folder / "run/agent/step-0002/prompt.txt").read_text()


FINAL = {"why": "b", "patch": '+x = {"why": 1}\n+y = {"stop": true}\n'}
DRAFT = '{"why": "draft", "set": {"overlap": "on"}}'


@pytest.mark.parametrize(
    "output",
    [
        f"{DRAFT} then ```json\n{json.dumps(FINAL)}\n``` That should do.",
        f'{{"why": broken\nSorry, again: {json.dumps(FINAL)}',
        f'{json.dumps({"idea": FINAL})}\n{{"tokens": 5}}',
        f"{INSTRUCTIONS}{json.dumps(FINAL)}{INSTRUCTIONS}",
    ],
    ids=range(4),
)
def test_the_last_answer_wins_and_a_patch_inside_it_does_not_confuse(output):
    assert last_answer(output) == FINAL


@pytest.mark.parametrize("before", [DRAFT, INSTRUCTIONS], ids=["draft", "echo"])
@pytest.mark.parametrize(
    "final",
    [
        '{"why": "final", "set": {"pingpong": "on"},}',
        '{"why": broken',
        '{"wh',
        "{'why': 'final', 'set': {'pingpong': True}}",
        '{\n  // the final one\n  why: "final"}',
        '{"note": 1,, "why": "final"}',
        '{"why": "final",, "then": {"stop": true}}',
        '{"why": "final", "set": {"a": 1}, "set": {"b": 2}}',
        '{"why": "final", "predicted_gain_pct": ' + "9" * 5000 + "}",
    ],
    ids=range(9),
)
def test_a_malformed_last_answer_fails_and_nothing_earlier_stands_in(before, final):
    with pytest.raises(BadInput, match="not valid JSON"):
        last_answer(f"{before}\n{final}\n")


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<thought>", "</thought>"),
        ("<reasoning>", "</reasoning>"),
        ("<seed:think>", "</seed:think>"),
        ("◁think▷", "◁/think▷"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ],
)
def test_a_draft_is_no_answer_however_a_model_marks_its_reasoning(start, end):
    draft = '{"why": "draft"}'
    for reply in (start + draft + end, start + draft, draft + end):
        with pytest.raises(BadInput, match="outside any reasoning"):
            last_answer(reply)
    assert last_answer(start + draft + end + '{"why": "meant"}') == {"why": "meant"}


def test_an_echo_of_the_prompt_is_no_answer():
    for echo in (
        INSTRUCTIONS,
        textwrap.indent(INSTRUCTIONS, "> "),
        textwrap.fill(INSTRUCTIONS, 30),
    ):
        with pytest.raises(BadInput, match="no JSON object"):
            last_answer(echo)
        assert last_answer(echo + '\n{"stop": true}') == {"stop": True}


def test_try_judges_on_all_shapes_and_a_rejection_is_a_success(cli):
    both = (*NEW, "--shape", "b32s1024-causal")
    entry = cli.json("try", *both, "--set", "overlap=on", "--why", "hide softmax", "--predict", 9)
    assert [e["verdict"] for e in (entry, *entry["other_shapes"])] == ["accepted", "accepted"]
    assert (entry["predicted_gain_pct"], entry["timing"]["low_pct"] > 0) == (9, True)
    (cli.folder / "shift.patch").write_text(ONLY_SHIFTS)
    ideas = [
        {"why": "back", "set": {"overlap": "off"}},
        {"why": "shift", "patch_file": "shift.patch"},
    ]
    (cli.folder / "ideas.json").write_text(json.dumps(ideas))
    back, shift = cli.json("try", "--out", "run", "--ideas", "ideas.json", "--device", "recorded")[
        "entries"
    ]
    assert (back["reason"], shift["reason"]) == ("slower", "invalid")
    assert "needs a GPU" in shift["detail"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["try", *NEW, "--set", "overlap=on"], "--why"),
        (["try", *NEW, "--why", "x"], "changes nothing"),
        (["try", *NEW, "--why", "x", "--patch", "gone.patch"], "No such file"),
        (["try", *NEW, "--why", "x", "--drop", "abc"], "not an accepted patch"),
        (["try", "--out", "run", "--why", "x", "--set", "overlap=on"], "give --shape"),
        (["try", *NEW, "--why", "x", "--set", "overlap=on", "--proposer", "\udcff"], "UTF-8"),
        (["agent", *NEW, "--", "no-such-agent"], "was not found"),
        (["brief", "gone"], "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(cli, words, cause):
    assert cause in cli.error(*words)


@pytest.mark.parametrize(
    ("idea", "cause"),
    [
        ('{"why": "x", "patch_file": "a\\u0000b"}', "not the name of a patch's file"),
        ('{"why": "x", "set": {"tile_n": ' + "9" * 5000 + "}}", "5000 digits"),
        ('{"why": "x", "patch": "one", "patch": "two"}', "'patch' is given 2 times"),
        ('{"why": "x\0"}', "control character"),
    ],
    ids=range(4),
)
def test_a_strange_list_of_ideas_is_refused_with_its_cause(tmp_path, idea, cause):
    (tmp_path / "ideas.json").write_text(f"[{idea}]")
    with pytest.raises(BadInput, match=cause):
        read_ideas(tmp_path / "ideas.json")


def test_a_brief_does_not_advise_what_was_just_rejected(tmp_path):
    with open_session(Request(tmp_path, [parse_workload("b8s8192")], device="recorded")) as session:
        history = session.judge(session.labs[0]).history
        change = history.findings[0].suggestions[0].change
        advice = re.compile(f"(Try|or) {spell_config(change)}(\\.| or)")
        assert advice.search(make_brief(tmp_path).text)
        best = history.incumbent
        verdict = {"parent": best.id, "verdict": "rejected", "reason": "slower"}
        session.run.ledger.append(best.but(config=best.config | change, **verdict))
    assert not advice.search(make_brief(tmp_path).text)


def test_a_brief_of_several_replayed_shapes_gives_each_its_own_facts(tmp_path):
    request = Request(tmp_path, device="recorded")
    results = search(request, Budget(2), shapes=["b32s1024-causal", "b8s8192"]).results
    text = make_brief(tmp_path).text
    stated = re.findall(r"(?m)^Config: plain, with (.*)", text)
    winners = [each.incumbent for each in histories_by_shape(read_run(tmp_path)[1]).values()]
    pools = bundled_pools("hopper")
    assert stated == [spell_config(changes(pools[w.shape].baseline, w.config)) for w in winners]
    assert "cluster=2" in stated[1]  # only the second shape's pool has that knob
    offered = [each.split("=") for each in re.findall(r"(?m)^\w+=\S+", text)]
    for pool in (pools[each.shape] for each in results):
        for name, values in offered:
            for value in values.replace("*", "").split("|"):
                RecordedLab(pool).read({name: value})


def test_a_brief_of_a_measured_run_names_the_librarys_files(tmp_path):
    text = make_brief(shutil.copytree(EXPERIMENTS / "runs" / "decode-small", tmp_path / "run")).text
    assert re.search(r"Source, in kernels/lib/: .*main_loop.py", text) and " TB/s, " in text


def test_a_search_that_was_killed_has_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(mcp, "_command", lambda *_, **__: ["sh", "-c", "kill -9 $$"])
    with mcp.Searches() as searches:
        searches.search_start(str(tmp_path))
        while (status := searches.search_status(str(tmp_path)))["state"] == "running":
            time.sleep(0.01)
    assert status["state"] == "failed" and "status -9" in status["error"]


def test_a_full_disk_is_no_compile_error_of_an_idea(tmp_path, kernel, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    idea = Idea(why="x", patch=patch_of(("spec.py", "SPEC = ", "def (:")))
    with pytest.raises(OSError, match=r"No space left on device: '/"):
        prebuild(tmp_path, kernel, [parse_workload("b8s8192")], "plain", [idea], 1)


def test_ideas_are_built_with_no_gpu_and_no_entry(cli):
    """They edit the library, which the serving kernel imports."""
    (cli.folder / "shift.patch").write_text(IDLE_IN_THE_LIBRARY)
    (cli.folder / "typo.patch").write_text(IDLE_IN_THE_LIBRARY.replace("inline_ptx", "inline_pxt"))
    ideas = [{"why": name, "patch_file": f"{name}.patch"} for name in ("shift", "typo")]
    (cli.folder / "ideas.json").write_text(json.dumps(ideas))
    words = ("--out", "run", "--shape", "decode-small", "--ideas", "ideas.json", "--build-only")
    good, bad = cli.json("try", *words)["builds"]
    assert (good["reason"], good["spill_bytes"]) == (None, 0)
    assert (good["barriers"], good["change"]["same_code"]) == ([], False)
    assert (bad["reason"], "inline_pxt" in bad["detail"]) == ("compile_error", True)
    assert not (cli.folder / "run" / "ledger.jsonl").exists()


# FlashAttention-2's run needs that package's source.
RUNS = sorted(path for path in (EXPERIMENTS / "runs").iterdir() if path.name != "flash2")


@pytest.mark.parametrize("run", RUNS, ids=lambda path: path.name)
def test_a_brief_of_a_real_run_is_short_and_whole(run, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # one run names its kernel by a relative path
    text = make_brief(shutil.copytree(run, tmp_path / "run")).text
    assert len(text) <= MAX_CHARACTERS
    knobs = {"triton": "warps=4*|8", "tile": "occupancy=1*|2", "fa3": "sm_margin=0*|4"}
    knobs |= {"cuda": "cluster=1*|2", "function": "band=256|512"}
    ours = ("decode-small", "short-window", "small-pages", "backward")
    ours += ("backward-folded", "backward-short")
    ours += ("tables-serving", "tables-fp8", "tables-latent", "tables-backward")
    knobs |= dict.fromkeys(ours, "code_shift=0*|1")
    knob = knobs.get(run.name, "tile_order=linear*|lpt")
    assert all(part in text for part in ("incumbent #", knob))
    assert "Rejected" in text or run.name == "function"  # both of its trials won
    assert ("no longer apply" in text) == ("Accepted patch" in text)  # the kernel has them now


def test_an_mcp_client_lists_and_calls_the_tools(cli):
    async def talk():
        server = StdioServerParameters(
            command=sys.executable, args=cli.command("mcp")[1:], cwd=cli.folder, env=cli.environment
        )
        async with Client(server) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert not result.is_error, result.content
                return json.loads(result.content[0].text)

            names = {tool.name for tool in (await client.list_tools()).tools}
            assert names >= {
                "brief",
                "try_idea",
                "log",
                "trace",
                "diff",
                "search_start",
                "search_stop",
            }
            entry = await call(
                "try_idea", run="run", shape="b8s8k", why="--json", set={"overlap": True}
            )
            assert (entry["verdict"], entry["why"]) == ("accepted", "--json")
            assert "incumbent #1" in (await call("brief", run="run"))["text"]
            files = (await call("source", run="run"))["files"]
            assert {"kernels/hopper/roles.py", "kernels/lib/main_loop.py"} <= set(files)
            assert "class Producer" in (await call("source", run="run", file="roles.py"))["text"]
            assert (await client.call_tool("source", {"run": "run", "file": "../x"})).is_error
            assert await call("traces", run="run") == {}
            (built,) = (
                await call("build_idea", run="run", why="x", set={"tile_n": 192, "tile_m": 192})
            )["builds"]
            assert built["reason"] == "invalid" and "shared memory" in built["detail"]
            path = (await call("trace", shape="b8s8k"))["path"]
            assert (await call("diff", a=path, b=path))["delta_pct"] == 0
            assert (await call("whatif", shape="decode-small"))["sites"][0]["source"]["line"]
            refused = await client.call_tool("trace", {"shape": "--help"})
            assert refused.is_error
            assert "bad shape" in refused.content[0].text

            await call("search_start", run="run")
            assert (await call("search_stop", run="run"))["state"] == "stopped"
            await call("search_start", run="run", trials=8)
            while (status := await call("search_status", run="run"))["state"] == "running":
                await asyncio.sleep(0.2)
            assert status["state"] == "finished"
            assert (await call("log", run="run"))["results"][0]["trials"] == 8

    if sign_of_gpu():
        pytest.skip("the server would measure, and this expects recordings")
    asyncio.run(talk())
