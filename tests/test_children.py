"""No process outlives the command that started it, however that command ends."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fa4opt.core.children import KEY_VARIABLE, Child, run
from fa4opt.core.remote import Remote


@pytest.fixture(autouse=True)
def hangups_are_heard():
    """Under nohup SIGHUP is ignored, and a child would inherit that. It inherits no handler."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


def children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        if status(path.name)[1:2] == [str(pid)]:
            found.append(int(path.name))
    return found


def status(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_all_end(parent, how):
    family = children(parent.pid)
    family += [pid for child in family for pid in children(child)]
    assert len(family) >= 2
    parent.send_signal(how)
    parent.wait(60)
    wait_until(lambda: all(status(pid)[:1] in ([], ["Z"]) for pid in family))


@pytest.mark.parametrize("how", [signal.SIGHUP, signal.SIGKILL])
def test_an_agent_and_what_it_started_end_with_the_command(cli, how):
    stubborn = f"trap '' TERM HUP; sleep 300 & touch {cli.folder}/started; wait"
    words = ("--out", "run", "--shape", "b8s8192", "--device", "recorded", "--", "sh", "-c")
    command = cli.command("agent", *words, stubborn)
    with Child(command, cwd=cli.folder, env=cli.environment) as parent:
        wait_until((cli.folder / "started").exists)
        assert_all_end(parent, how)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_the_mcp_server_and_its_commands_end_on_a_signal(cli, how):
    os.mkfifo(cli.folder / "run.json")  # the search waits here for as long as it lives
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    start = {"name": "search_start", "arguments": {"run": "."}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with Child(cli.command("mcp"), cwd=cli.folder, env=cli.environment, **pipes) as server:
        for message in (
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": start},
        ):
            server.stdin.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")
            if "id" in message:
                assert "result" in json.loads(server.stdout.readline())
        assert_all_end(server, how)


def test_a_child_that_ends_or_never_starts_leaves_no_guard():
    before = set(children(os.getpid()))
    assert Child([sys.executable, "-S", "-c", "raise SystemExit(4)"]).wait() == 4
    with pytest.raises(FileNotFoundError):
        Child(["/no/such/program"])
    assert set(children(os.getpid())) <= before


def test_no_child_inherits_the_endpoints_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret-of-mine")
    remote = Remote("fa4opt.build.compiler", {"ADDED": "1"})
    seen = [run(["env"]).stdout, run(["env"], env=os.environ | {"ADDED": "1"}).stdout]
    seen.append(Child(["env"], stdout=subprocess.PIPE).communicate()[0])
    environ = Path(f"/proc/{remote.start().pid}/environ")
    wait_until(environ.read_bytes)
    seen.append(environ.read_bytes())
    remote.close()
    assert all(b"PATH=" in each and b"secret-of-mine" not in each for each in seen)


def test_an_agent_finds_the_key_neither_in_its_environment_nor_in_its_parents(cli):
    seen = cli.folder / "seen"
    spy = f"cat /proc/$$/environ /proc/$PPID/environ > {seen}; echo '{{\"stop\": true}}'"
    words = ("--out", "run", "--shape", "b8s8192", "--device", "recorded", "--steps", 1)
    cli("agent", *words, "--", "sh", "-c", spy, FA4OPT_API_KEY="secret-of-mine", BESIDE="kept")
    assert seen.read_bytes().count(b"BESIDE=kept") == 2
    assert b"secret-of-mine" not in seen.read_bytes()
