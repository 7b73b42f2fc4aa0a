"""What `fa4opt.attention` hands to its kernel, with CPU tensors that pass for CUDA ones."""

import pytest
import torch
import tvm_ffi

import fa4opt
from fa4opt.runtime import launchers, layouts, tuned
from fa4opt.workloads import parse_workload
from tests.conftest import FAST


@pytest.fixture
def as_cuda(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(layouts, "_kept", {})
    monkeypatch.setattr(layouts, "_latest", {})


@pytest.fixture
def handed(as_cuda, monkeypatch):
    seen = []
    monkeypatch.setattr(launchers, "dense_launcher", lambda *_: lambda *given: seen.append(given))
    return seen


def tensor(*size):
    return torch.randn(size or (2, 8, 4, 64), dtype=torch.bfloat16)


def test_a_repeated_call_is_read_in_place_and_gets_new_outputs(handed):
    q, k = tensor(2, 4, 8, 64).transpose(1, 2), tensor(2, 5, 2, 64)
    first, (second, lse) = (fa4opt.attention(q, k, k, return_lse=each) for each in (False, True))
    third = fa4opt.attention(q, k, k, softmax_scale=0.5)
    assert all(call[0] is q and call[1] is k for call in handed)
    assert [call[5] for call in handed] == [0.125, 0.125, 0.5]
    assert len({each.data_ptr() for each in (first, second, third)}) == 3
    assert first.shape == q.shape and first.is_contiguous()
    assert (lse.shape, lse.dtype) == ((2, 4, 8), torch.float32)


def test_the_same_layout_at_a_misaligned_address_is_copied(handed):
    memory = tensor(4097)
    aligned, shifted = memory[:-1].view(2, 8, 4, 64), memory[1:].view(2, 8, 4, 64)
    for k in (aligned, shifted, tensor(2, 8, 1, 64).expand(2, 8, 4, 64)):
        fa4opt.attention(aligned, k, aligned)
        assert (handed[-1][1] is k) == (k is aligned)
        assert torch.equal(handed[-1][1], k) and not handed[-1][1].data_ptr() % 16


def test_the_kernel_always_gets_a_positive_scale(handed):
    q = tensor().requires_grad_()
    with torch.no_grad():
        for scale in (-2, 0, None):
            fa4opt.attention(q, q, q, softmax_scale=scale)
    assert [call[5] for call in handed] == [2, 1, 0.125]
    assert torch.equal(handed[0][0], -q) and not handed[1][0].any()


def test_a_tensor_that_needs_gradients_is_launched_on_as_it_is(handed):
    q = tensor().requires_grad_()
    with torch.no_grad():
        out = fa4opt.attention(q, q, q)
    assert handed[0][0] is q and not out.requires_grad
    assert tvm_ffi.convert(q).data_ptr() == q.data_ptr()  # `__dlpack__` itself would refuse it


def test_no_keys_give_zeros_without_a_launch(handed):
    none = tensor(2, 0, 4, 64)
    out, lse = fa4opt.attention(tensor(), none, none, return_lse=True)
    assert not handed and not out.any() and lse.isneginf().all()


def test_a_stale_config_is_marked_and_warned_of(as_cuda, kernel, inline_cli, tmp_path, monkeypatch):
    path, shape = str(tmp_path / "mine.json"), parse_workload("b2s8h4-causal")
    monkeypatch.setenv("FA4OPT_TUNED", path)
    monkeypatch.setattr(launchers, "card_of", lambda _: launchers.Card(kernel, "H100", 132))
    monkeypatch.setattr("fa4opt.runtime.loader._shared_function", lambda _: lambda *_: None)
    old = {"kernel": "hopper", "device": "H100", "identity": "old", "toolchain": "4.8", "time": ""}
    tuned.save(tuned.Tuned(shape=shape.key, config=FAST | {"persistence": "off"}, **old))
    tuned.save(tuned.Tuned(shape="b1s1", config={"retired": 1}, **old))
    with pytest.warns(UserWarning, match="stale") as caught:
        for _ in range(2):
            fa4opt.attention(*[tensor(2, 8, 4, 128)] * 3, causal=True)
    # A compile process that ends may leave a ResourceWarning.
    assert [each.filename for each in caught if each.category is not ResourceWarning] == [__file__]
    screen = inline_cli("tuned").stdout
    assert all(word in screen for word in ("stale", "unusable", "--recheck"))
    assert screen.count("current") == len(tuned.stores()["shipped"])
