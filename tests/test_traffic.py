"""A server's requests become batches, and `random:N` draws workloads."""

import gzip
import json
from collections import Counter

import pytest

from fa4opt.commands.benchmarking import _typical_batches
from fa4opt.core.errors import BadInput
from fa4opt.kernel import kernel_for
from fa4opt.workloads import parse_workload
from fa4opt.workloads.batching import read_load
from fa4opt.workloads.classes import CallClass, SizeClass
from fa4opt.workloads.drawn import read_draw
from fa4opt.workloads.models import Model, read_served
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.traffic import Traffic, read_traffic

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CONFIG = {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    (path := tmp_path_factory.mktemp("model") / "config.json").write_text(json.dumps(CONFIG))
    return path


@pytest.fixture
def load(config, tmp_path):
    def read(text, **limits):
        (tmp_path / "traffic").write_text(text)
        return read_load(read_served(Model(config)), Traffic(tmp_path / "traffic", **limits))

    return read


def steps(mix):
    return Counter({tuple(sorted(each.requests)): n for each, n in mix.calls.items()})


def test_a_long_prompt_is_cut_into_chunks_beside_the_requests_that_decode(load):
    found = steps(load(f"{HEADER}0,100,3\n0,1500,2\n", max_batched_tokens=1000))
    expected = [((100, 100), (900, 900)), ((1, 101), (600, 1500)), ((1, 102), (1, 1501))]
    assert found == Counter(expected)


def test_requests_wait_for_their_arrival_and_for_room(load):
    alone = Counter([((100, 100),), ((1, 101),), ((200, 200),)])
    assert steps(load(f"{HEADER}60,200,1\n0,100,2\n")) == alone
    assert steps(load(f"{HEADER}0,100,2\n0,200,1\n", max_requests=1)) == alone


def test_a_shared_prefix_is_not_computed_again(load):
    rows = [(0, 1100, [7, 8, 9]), (5000, 1300, [7, 8, 10]), (9000, 1200, [3, 8, 9])]
    names = ("timestamp", "input_length", "hash_ids")
    lines = (json.dumps(dict(zip(names, row, strict=True), output_length=1)) for row in rows)
    expected = [((1100, 1100),), ((276, 1300),), ((1200, 1200),)]
    assert steps(load("\n".join(lines))) == Counter(expected)


def test_a_few_batches_of_each_class_stand_for_all_the_work(load):
    rows = [(n / 20, 200 + n * 37 % 3000, 20 + n * 53 % 300) for n in range(300)]
    mix = load(HEADER + "".join("{},{},{}\n".format(*row) for row in rows))
    decoded = sum(n * sum(k for q, k in b.requests if q == 1) for b, n in mix.calls.items())
    exact = sum(tokens + step for _, tokens, out in rows for step in range(1, out))
    assert decoded == pytest.approx(exact, rel=0.05)
    classes = mix.sampled_classes()
    assert max(map(len, classes.values())) == 18
    benched = _typical_batches(mix, mix.coverage())
    assert 1 < len(benched) < len(classes)
    assert all(parse_workload(key) in classes[name] for key, name in benched.items())


@pytest.mark.parametrize(
    "content",
    [
        f"{HEADER}2023-11-16 18:15:46.25,1200,30\n2023-11-16 18:15:47.75,7,1".encode(),
        'Export\r\n\r\ntime;prompt tokens;output tokens\r\n0;"1,200";30\r\n1,5;7;1'.encode(
            "utf-16"
        ),
        b"arrival_ms\ttokens_in\ttokens_out\tuser\n500\t1200.0\t30\ta\n2000\t7\t1\tb\n\n",
        b'{"timestamp": 0, "input_length": 1200, "output_length": 30}\n'
        b'{"output_length": 1, "input_length": 7, "timestamp": 1500, "hash_ids": [0]}',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "traffic.gz").write_bytes(gzip.compress(content))
    found = read_traffic(tmp_path / "traffic.gz")
    assert (list(found.tokens_in), list(found.tokens_out)) == ([1200, 7], [30, 1])
    assert (found.arrivals[1] - found.arrivals[0]) / found.per_second == 1.5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{HEADER}0,5,5\n\n1,-5,5\n", "line 4: ContextTokens is '-5'"),
        (f"{HEADER}0,5,5\n1,5\n", "line 3: it has 2 values"),
        (f"{HEADER}noon,5,5\n", "line 2: TIMESTAMP is 'noon'"),
        (f"{HEADER}0,5,5\n2024-01-01 10:00:00,5,5\n", "line 3: TIMESTAMP has both dates and"),
        ("ContextTokens,GeneratedTokens\n5,5\n", "line 1: nothing gives the arrival"),
        ("time,tokens_in,tokens_out,cached_tokens\n0,5,5,2\n", "line 1: 'cached_tokens' is not"),
        ("0,5,5\n", "line 1: it has no header"),
        ('{"time": 0, "input_len": 5, "output_len": 5}\n{"time": 1,', "line 2: it is not JSON"),
        ('{"time": 0, "input_len": 5, "output_len": 5, "hash_ids": [1, 2]}', "line 1: it has 2"),
        (HEADER, "holds no requests"),
        (f"{HEADER}0,9000,5\n", "more than the model's 8,192"),
    ],
)
def test_a_bad_file_is_named_by_its_line(load, text, cause):
    with pytest.raises(BadInput, match=cause):
        load(text)


def test_the_commands_take_traffic_only_with_a_model(inline_cli, config, tmp_path):
    (tmp_path / "t.csv").write_text(f"{HEADER}0,100,50\n")
    shown = inline_cli("shapes", "--model", config, "--traffic", "t.csv").stdout
    assert shown.startswith("decode b1-4 h32kv32d128p16")
    assert "--model" in inline_cli.error("shapes", "b1s64", "--traffic", "t.csv")
    assert "Give it as --traffic" in inline_cli.error("search", "--shapes", "t.csv")


def test_random_workloads_are_seeded_and_supported_and_keep_their_class_at_run_time():
    drawn = read_draw("random:150:3").workloads
    assert drawn[:20] == read_draw("random:20:3").workloads != read_draw("random:20").workloads
    kernels = {each: kernel_for([each]) for each in drawn}
    assert {each.info.name for each in kernels.values()} == {"hopper", "serving", "fp8", "backward"}
    for each, kernel in kernels.items():
        kernel.require_supported(each)
        if isinstance(each, Batch):
            sizes = SizeClass.of(each.request_count, each.total_queries, each.max_queries)
            assert CallClass.of(sizes.applied_to(each.features)) == CallClass.of(each)
    with pytest.raises(BadInput, match="random:N:SEED"):
        read_draw("random:0")
