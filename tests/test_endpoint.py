"""A model at an endpoint drives a replayed run. The server is a script, on loopback."""

import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from fa4opt.agent import conversation, endpoint
from fa4opt.agent.driver import MAX_OUTAGES, Limits
from fa4opt.agent.endpoint import Endpoint
from fa4opt.agent.prebuild import Built
from fa4opt.binary.protocol import Unpaired
from fa4opt.cli import app
from fa4opt.commands import ideas
from fa4opt.commands.session import Request
from fa4opt.commands.watching import Watcher
from fa4opt.core.errors import BadInput
from fa4opt.ledger.run import read_run, trace_path
from fa4opt.search.loop import Budget
from fa4opt.workloads import parse_workload
from tests.conftest import TRACES, patch_of

pytestmark = pytest.mark.usefixtures("small_pools")

KEY = "made-up-key-0123456789"
OVERLAP = {"why": "hide the softmax", "set": {"overlap": "on"}}
PATCH = {"why": "a comment", "patch": patch_of(("plan.py", "MAX_STAGES = 4", "MAX_STAGES = 4 #"))}
STOP = {"stop": True}


def says(content, finish="stop", **message):
    text = json.dumps(content) if isinstance(content, dict) else content
    choice = {"index": 0, "finish_reason": finish, "message": {"content": text, **message}}
    return 200, json.dumps({"choices": [choice], "usage": {"total_tokens": 1000}})


def fails(status, message="no"):
    return status, json.dumps({"error": {"message": message}})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.keys.add(self.headers["Authorization"])
        server.headers += str(self.headers)
        if (reply := server.script.pop(0) if server.script else says(STOP)) == "stall":
            server.done.wait(20)
            return
        self.send_response(reply[0])
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(reply[1].encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv(endpoint.KEY_VARIABLE, KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.requests, made.keys, made.headers, made.script = [], set(), "", []
        made.done, made.warnings, made.run = threading.Event(), [], tmp_path / "run"
        made.watcher = Watcher()
        made.watcher.warn = made.warnings.append
        made.endpoint = Endpoint(f"http://127.0.0.1:{made.server_port}/v1", "scripted")
        made.request = Request(made.run, [parse_workload("b8s8192")], device="recorded")
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.done.set()
        made.shutdown()


def drive(server, *script, steps=5, seconds=60, **limits):
    server.script += script
    limits = Limits(steps, seconds, **limits)
    return ideas.agent(server.request, server.endpoint, limits, watcher=server.watcher).steps


def told(server):
    """What the model was sent last in each request."""
    return [each["messages"][-1]["content"] for each in server.requests]


def test_the_model_reads_the_source_and_a_trace_and_has_knobs_judged(server):
    drive(server, steps=0)
    (baseline,) = read_run(server.run)[1]
    (kept := trace_path(server.run, baseline.shape, baseline.identity)).parent.mkdir()
    kept.write_bytes((TRACES / "b32s1024-causal-plain.fa4trace").read_bytes())
    reads = says('Let me look.\n```json\n{"read": "kernels/hopper/roles.py"}\n```')
    first, last = drive(server, reads, says({"trace": 0}), says(OVERLAP))
    brief, source, trace, next_brief = told(server)
    assert "incumbent #0" in brief and "class Producer" in source and "incumbent #1" in next_brief
    assert json.loads(trace)["roles"] and json.loads(trace)["findings"]
    assert (first.entries, first.tokens, last.stopped) == ((1,), 3000, True)
    assert read_run(server.run)[1][1].verdict == "accepted"


def test_a_patch_is_built_and_mended_before_it_may_be_judged(server, monkeypatch):
    hangs = Unpaired(wait="wait V", fault="missing arrival", detail="V is never released")
    results = iter([{"barriers": (hangs,)}, {"barriers": ()}])
    monkeypatch.setattr(
        conversation, "prebuild", lambda *_: [Built(why="", shape="s", **next(results))]
    )
    judge = says({"judge": True})
    step, _ = drive(server, says(PATCH), judge, says(PATCH), judge)
    _, faulty, too_soon, sound, _ = told(server)
    assert "V is never released" in faulty and "no patch has been built" in too_soon
    assert '{"judge": true}' in sound
    (entry,) = [each for each in read_run(server.run)[1] if each.patch]
    assert (entry.id,) == step.entries and "needs a GPU" in entry.detail


def test_builds_are_numbered_and_the_chosen_ones_are_judged_together(server, monkeypatch):
    def prebuild(*asked):
        return [Built(why="", shape="s") for _ in asked[4]]

    monkeypatch.setattr(conversation, "prebuild", prebuild)
    batch = says({"ideas": [PATCH, OVERLAP, {"why": "wider", "set": {"tile_n": 128}}]})
    step, _ = drive(server, batch, says({"judge": [4]}), says({"judge": [2, 3]}))
    assert "This is build 3" in told(server)[1] and "builds 1, 2, 3" in told(server)[2]
    entries = [read_run(server.run)[1][number] for number in step.entries]
    assert [(each.why, each.parent) for each in entries] == [(OVERLAP["why"], 0), ("wider", 0)]
    assert [each.verdict for each in entries].count("accepted") == 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (says(None, refusal="I cannot help with that."), "refused: I cannot help"),
        (says("", "content_filter"), "refused"),
        (says(json.dumps(OVERLAP) + " Or rather,", "length"), "cut off"),
        (says("I would make it faster."), "no JSON object"),
        (says({"read": "../../run.json"}), "has no file"),
        (says({"look": "whatif"}), "needs a GPU"),
        (says({"trace": 7}), "have a trace are: none"),
        (says(OVERLAP | {"read": "roles.py"}), "must be alone"),
        (says({"why": "x", "set": {"nope": 1}}), "unknown knob"),
        (says({"why": "x", "patch": "".join(PATCH["patch"].splitlines(True)[:-2])}), "cut off"),
        (says({"why": "x", "patch": PATCH["patch"].replace("-MAX_", "-MIN_")}), "invalid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_useless_reply_is_explained_to_the_model_and_never_judged(
    server, reply, cause, monkeypatch
):
    monkeypatch.setattr("fa4opt.build.builder.Builder.submit", lambda *_: None)  # the incumbent
    (step,) = drive(server, reply)
    assert cause in told(server)[1] and step.stopped
    assert len(read_run(server.run)[1]) == 1


def test_other_feedback_replaces_all_that_a_trace_tells_and_a_goal_ends_the_run(server):
    script = says({"trace": 0}), says(OVERLAP), says(OVERLAP)
    (step,) = drive(server, *script, feedback=lambda _: "Counters.", speedup=1.05)
    prompt, refusal = told(server)
    assert prompt.endswith("Counters.\n") and "up to +" not in prompt and "look" not in prompt
    assert "no traces" in refusal and step.entries


def test_a_model_that_keeps_refusing_costs_a_step_and_the_run_goes_on(server):
    bad, good = drive(server, *[says(None, refusal="No.")] * 3, says(OVERLAP), steps=2)
    assert "refused" in bad.failure and good.entries == (1,)
    assert "Your last step failed: the model refused" in told(server)[-1]


def test_a_rate_limit_is_waited_out(server):
    (step,) = drive(server, fails(429), fails(429), fails(503), says(OVERLAP), steps=1)
    assert (step.failure, step.entries, len(server.requests)) == (None, (1,), 4)


@pytest.mark.parametrize("reply", [(200, "<html>"), (200, '{"choices": []}'), (200, "[1]")])
def test_an_answer_that_is_no_completion_costs_a_step(server, reply):
    bad, good = drive(server, reply, says(OVERLAP), steps=2)
    assert "chat completion" in bad.failure and good.entries == (1,)


def test_a_server_that_stalls_is_left_at_the_steps_time(server):
    start = time.monotonic()
    (step,) = drive(server, "stall", steps=1, seconds=0.5)
    assert "no reply in" in step.failure and time.monotonic() - start < 15


def test_the_budget_of_tokens_caps_each_reply_and_counts_across_sittings(server):
    steps = drive(server, *[says({"read": "kernels/lib/polynomial.py"})] * 9, tokens=5000)
    spent = sum(step.tokens for step in steps)
    assert 0 < spent <= 5000 and "tokens is used up" in server.warnings[-1]
    caps = [each["max_completion_tokens"] for each in server.requests]
    assert caps == sorted(caps, reverse=True) and caps[0] < 5000
    assert drive(server, tokens=spent + 100) == steps and len(server.requests) == len(caps)


def test_the_key_goes_to_the_server_and_into_no_file(server):
    echo = says({"why": f"my key is {KEY}", "set": {"overlap": "on"}})
    bad, *_ = drive(server, fails(401, f"{KEY} is not valid"), echo)
    assert "401" in bad.failure and server.keys == {f"Bearer {KEY}"}
    files = [path for path in server.run.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize("key", ["", KEY], ids=["no key", "our key"])
def test_nothing_that_is_meant_for_openai_is_sent(server, monkeypatch, key):
    monkeypatch.setenv(endpoint.KEY_VARIABLE, key)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: private")
    server.endpoint = Endpoint(server.endpoint.url, "scripted")
    drive(server)
    assert server.keys == {f"Bearer {key or 'none'}"} and "private" not in server.headers
    assert os.environ["OPENAI_ORG_ID"] == "private"


@pytest.mark.parametrize(
    "form", ["<think>{}</think>I am not sure.", "{}\n</think>", "<think>{}", "[THINK]{}[/THINK]"]
)
def test_a_draft_in_the_models_reasoning_is_never_judged(server, form):
    reply = says(form.format(json.dumps(OVERLAP)))
    thought = says(f"<think>{json.dumps(STOP)}</think>{json.dumps(OVERLAP)}")
    failed, judged = drive(server, *[reply] * 3, thought, steps=2)
    assert "no JSON object" in failed.failure and (failed.entries, judged.entries) == ((), (1,))


def test_a_search_goes_on_without_a_model_that_fails(server):
    server.script += [fails(404, "no such model")] * 9
    given = server.request, Budget(6), server.endpoint, Limits(9, 60)
    found = ideas.search_with_model(*given, watcher=server.watcher)
    assert len(found.steps) == MAX_OUTAGES and found.results[0].speedup > 1.2
    early, late = server.warnings
    assert "does not answer yet" in early and "Going on without the model" in late


def test_the_command_line_goes_from_knobs_to_ideas(server):
    server.script += [says("OK"), says({"why": "back", "set": {"overlap": "off"}})]
    words = ["search", "--shape", "b8s8192", "--device", "recorded", "--out", str(server.run)]
    words += ["--trials", "3", "--endpoint", server.endpoint.url, "--llm", "scripted", "--json"]
    found = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)
    assert [step["stopped"] for step in found["steps"]] == [False, True]
    trials = [each for each in read_run(server.run)[1] if each.parent is not None]
    assert [each.proposer for each in trials if each.stage == "trial"][3:] == ["agent"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda url: url.removeprefix("http://"), "must be a URL"),
        (lambda url: url.replace("//", "//me:secret@"), "no key"),
        (lambda url: f"{url}?key=secret", "no key"),
    ],
)
def test_a_bad_url_is_refused_before_a_run_begins(server, change, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        ideas.agent(server.request, Endpoint(change(server.endpoint.url), "x"), Limits(1, 1))
    assert "secret" not in str(refusal.value) and not server.run.exists()
