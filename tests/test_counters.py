"""Which launches share a kernel's counters. The host's memory stands in for the device's."""

import pytest
import torch

from fa4opt.runtime import counters


@pytest.fixture
def graphs(monkeypatch):
    """The semaphore that each graph posts when it is destroyed."""
    held = {}
    monkeypatch.setattr(counters, "_post_when_destroyed", held.__setitem__)
    return held


@pytest.fixture
def get(monkeypatch, graphs):
    monkeypatch.setattr(counters, "lasting_tensor", lambda _, values: torch.tensor(values))
    shared = counters.Counters()

    def get(stream=7, capture=-1, device=0, size=1, owner=shared):
        graph = None if capture == -1 else capture
        monkeypatch.setattr(counters, "_current_stream", lambda _: (stream, capture, graph))
        return owner.get(device, size)

    return get


def test_launches_in_one_stream_or_one_graph_share_counters(get):
    eager = get()
    assert get(capture=3) is get(capture=3)
    assert get() is eager


def test_launches_that_may_overlap_do_not(get):
    others = [{}, {"stream": 8}, {"device": 1}, {"capture": 3}, {"capture": 3, "stream": 8}]
    others += [{"capture": 4}, {"owner": counters.Counters()}, {"size": 5}]
    handed = [get(**other) for other in others]
    assert len({each.data_ptr() for each in handed}) == len(others)
    assert handed[-1].shape == (5,)


def test_counters_serve_another_graph_only_once_theirs_is_destroyed(get, graphs):
    first, second = get(capture=1), get(capture=2)
    counters._libc.sem_post(graphs[1])
    assert get(capture=3) is first
    assert not any(get(capture=4) is each for each in (first, second))
