"""Ragged batches and the features of dense shapes: their text, and what they cost."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fa4opt.core.errors import BadInput
from fa4opt.workloads import parse_workload
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import parse_requests

lengths = st.integers(0, 40)


def test_lengths_rise_geometrically_in_a_shuffled_order():
    requests = parse_requests("5 x 256..4k + 2 x 4 over 100")
    assert sorted(requests[:5]) == [(n, n) for n in (256, 512, 1024, 2048, 4096)]
    assert list(requests[:5]) != sorted(requests[:5])
    assert requests[5:] == ((4, 100), (4, 100))


def test_a_typed_batch_keeps_its_short_form():
    batch = parse_workload("1 x 2048 over 8k + 64 X 1 over 512..8192 h32kv8 p16")
    assert batch.key == "1x2048over8192+64x1over512..8192-h32kv8d128p16-bf16-causal"
    assert (batch.max_queries, batch.group, batch.head_dim_v) == (2048, 4, 128)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(lengths, lengths), max_size=12), lengths, st.booleans())
def test_any_batch_reads_back_and_counts_the_pairs_that_are_visible(requests, window, causal):
    batch = Batch(((3, 7), *requests), causal=causal, window=window * causal, softcap=0.5)
    assert parse_workload(batch.key) == batch
    assert re.fullmatch(r"[a-z0-9.+-]+", batch.key)
    visible = sum(
        not causal or 0 <= row + keys - queries - key < (window or keys)
        for queries, keys in batch.requests
        for row in range(queries)
        for key in range(keys)
    )
    assert batch.flops == 4 * 16 * 128 * visible


@pytest.mark.parametrize(
    ("text", "megabytes", "gflop", "floor_us"),
    [
        ("8x1over512..4096-h32kv8p16", 59, 0, 23),
        ("1x2048over8192+64x1over512..8192-h32kv8p16", 801, 243, 286),
        ("4x1024..8192-h64kv8d64w128p16-sinks", 283, 32, 95),
        ("6x1024..8192-d192dv128", 452, 604, 711),
        ("4x2048over2048..32768-h32kv8p16-fp8", 209, 1640, 1094),
    ],
)
def test_a_batch_knows_its_traffic_and_its_floor(text, megabytes, gflop, floor_us):
    batch = parse_workload(text)
    found = batch.bytes / 1e6, batch.flops / 1e9, batch.floor_us
    assert tuple(map(round, found)) == (megabytes, gflop, floor_us)


def test_a_dense_shape_keeps_every_feature_in_its_key_and_its_batch():
    key = "b2s64q8h4kv2d192dv128w32p16-fp8-causal-sinks-softcap50-lse-invariant-bwd-deterministic"
    shape = parse_workload(key)
    assert shape.key == key
    assert shape.as_batch().key == key.replace("b2s64q8", "2x8over64-")
    assert shape.as_batch().flops == shape.flops


def test_the_head_size_of_v_follows_that_of_k_unless_it_was_set_apart():
    assert replace(Shape(1, 1, 1), head_dim=64) == Shape(1, 1, 1, head_dim=64)
    assert replace(Shape(1, 1, 1, head_dim_v=32), head_dim=64).head_dim_v == 32


def test_batches_are_near_by_what_the_host_knows():
    decode, longer, wider, prefill = (
        parse_workload(f"{requests}-h32kv8p16")
        for requests in ("8x1over512", "8x1over64k", "128x1over512", "8x512")
    )
    assert decode.distance(decode) == 0
    assert decode.distance(longer) < 0.1 < decode.distance(wider) < decode.distance(prefill)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0x8", "at least one request"),
        ("4x8..2", "must rise"),
        ("1x2..8", "one request has one length"),
        ("4x8+", "cannot read"),
        ("4x8-b2", "already give the batch"),
        ("4x0", "no request has both"),
        ("99999999x8", "at most 65536 requests"),
        ("4x8-w4-noncausal", "needs a causal mask"),
    ],
)
def test_a_bad_batch_names_its_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_workload(text)
