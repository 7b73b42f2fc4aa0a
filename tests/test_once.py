"""Launches for outside tools, on the CPU."""

import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from fa4opt.device import tools
from fa4opt.device.messages import Variant
from fa4opt.trace import counters
from fa4opt.worker import once
from fa4opt.workloads import parse_workload
from fa4opt.workloads.cases import AttentionCase

SHAPE = "b1s64h2"


@pytest.fixture
def events(monkeypatch):
    """What happens, in order. The profiler is a stand-in that runs its command in this process."""
    seen, on_device = [], AttentionCase.problem

    @contextmanager
    def profile():
        seen.append("profile")
        yield

    def run_tool(command):
        name, *arguments = command[command.index("fa4opt.worker.once") + 1 :]
        getattr(once, name)(*arguments)
        return "", 0

    card = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(AttentionCase, "problem", lambda c, seed, _: on_device(c, seed, "cpu"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda.profiler, "profile", profile)
    monkeypatch.setattr(counters, "find_tool", str)
    monkeypatch.setattr(counters, "run_tool", run_tool)
    return seen


def test_a_profiler_sees_one_warm_launch(events, monkeypatch, kernel):
    variant = Variant(kernel=kernel.folder, library="kernel.so", config={})
    monkeypatch.setattr(once, "bind_variant", lambda *_: lambda *_: events.append("launch"))
    counters.read_counters(variant, parse_workload(SHAPE))
    assert events == ["launch", "profile", "launch"]

    events.clear()
    relaunch = SimpleNamespace(
        restore=lambda: events.append("restore"),
        run=lambda _: events.append("warm"),
        put_back=lambda: events.append("put back"),
        launch_as_is=events.append,
    )
    monkeypatch.setattr(once, "read_captured", str)
    monkeypatch.setattr(once, "Relaunch", lambda *_: relaunch)
    counters.read_counters(variant)
    assert events == ["restore", "warm", "put back", "profile", variant.library]


def test_a_peer_is_called_once(events, monkeypatch):
    def attend(q, *_, **__):
        events.append(q.shape)
        return q

    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    once.peer("cudnn", SHAPE)
    assert events == [(1, 2, 64, 128)]


def test_a_refusal_ends_the_process_with_its_reason():
    done = subprocess.run(tools.launching("peer", "cudnn", "b0"), capture_output=True, text=True)
    assert done.returncode == 1 and "b0" in done.stderr and "Traceback" not in done.stderr
