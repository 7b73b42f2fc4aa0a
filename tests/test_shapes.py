import pytest
from hypothesis import given
from hypothesis import strategies as st

from fa4opt.core.errors import BadInput
from fa4opt.workloads.dense import Shape, parse_shape
from fa4opt.workloads.features import Features
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.mix import require_covered
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.suites import CORE_SUITE


def test_defaults_are_filled_in_and_echoed():
    shape = parse_shape("b8s8192")
    assert shape == Shape(8, 8192, 8192, heads=16, kv_heads=16, head_dim=128, dtype="bf16")
    assert shape.key == "b8s8192h16kv16d128-bf16"


@pytest.mark.parametrize(
    "text",
    [
        "b4s2kq512h32kv8d64-causal-fp16",
        "D64KV8H32Q512S2048B4-FP16-Causal",
        "b4-causal-s2kkv8h32q512d64-fp16",
    ],
)
def test_order_case_and_k_do_not_matter(text):
    assert parse_shape(text) == Shape(
        4, 512, 2048, heads=32, kv_heads=8, head_dim=64, causal=True, dtype="fp16"
    )


def test_kv_after_a_number_is_not_read_as_k():
    assert parse_shape("b1s8kv2").seqlen_k == 8


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lacks the batch"),
        ("b8", "lacks the length"),
        ("b0s8", "batch .* from 1"),
        ("b8s8x3", "cannot read 'x3'"),
        ("b8s8b2", "twice"),
        ("b8s8h6kv4", "6 heads cannot share 4"),
        ("b8s8-fp16-bf16", "both"),
        ("b8s8-fp4", "cannot read '-fp4'"),
        ("b1s" + "9" * 100, "from 1 to"),
        ("b1s" + "9" * 10**6, "at most 200 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_shape_names_its_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_shape(text)


sizes = st.integers(1, 10**6)


@given(sizes, sizes, sizes, st.integers(1, 64), st.integers(1, 8), st.booleans(), st.booleans())
def test_the_full_text_reads_back(batch, queries, keys, kv_heads, group, causal, lse):
    heads = {"heads": kv_heads * group, "kv_heads": kv_heads, "head_dim": 64}
    shape = Shape(batch, queries, keys, **heads, causal=causal, dtype="fp16", lse=lse)
    assert parse_shape(shape.key) == shape


@given(st.text("bsqhkvd0123456789-causlfp ٣", max_size=24))
def test_any_text_is_a_shape_or_a_clear_error(text):
    try:
        assert parse_shape(text).flops > 0
    except BadInput as error:
        assert "A shape looks like" in str(error)


def test_flops_count_the_area_under_the_mask():
    full = 4 * 8 * 16 * 8192 * 8192 * 128
    assert parse_shape("b8s8k").flops == full
    assert parse_shape("b8s8k-causal").flops == full / 2
    assert parse_shape("b8s8kq4k-causal").flops == full * 3 / 8
    assert parse_shape("b8s4kq8k-causal").flops == full / 8


@pytest.mark.parametrize(
    "content",
    [
        b"b8s8k\n\n# a comment\nb2s1024-causal\nb8s8192\n",
        b"batch,seqlen,causal,dtype\n8,8192,false,bf16\n2,1024,true,bf16\n8,8192,false,bf16\n",
        "Batch; SeqLen; Causal\r\n8;8k;NO\r\n;;\r\n2;1024;1\r\n8;8192;0".encode("utf-16"),
        "Modèle B, batch sizes\n\nModel\tBatch size\tSeq. length (tokens)\tis_causal\tCalls\n"
        "a\t8.0\t8 192\tFALSE\t2\nb\t2\t1024\tY\t1\nc\t9\t9\tN\t0\nTotal\t\t\t\t3".encode("cp1252"),
        b'sep=,\nB,N_CTX,mask,notes\n8,"8,192",none,"two\nlines"\n2,1k,causal\n8,8192,,\n',
        b"| shape | count |\n|---|---|\n| b8s8k | 2 |\n| b2s1k-causal | 1 |\n",
        b"batch  seq_len  causal\n  8  8192  0\n  2  1024  1  # short\n  8  8192  0\n",
    ],
)
def test_files_of_shapes_count_their_calls(tmp_path, content):
    (tmp_path / "shapes").write_bytes(content)
    found = read_mix([], [tmp_path / "shapes"]).calls
    assert found == {parse_shape("b8s8k"): 2, parse_shape("b2s1k-causal"): 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"b8s8k\nnonsense\n", "line 2: bad shape"),
        (b"batch,seqlen,dropout\n1,2,.1\n", "no supported shapes. b1s2.*: it has dropout"),
        (b"batch,seqlen,head_dimm\n1,2,3\n", "unknown column 'head_dimm'. Did you mean"),
        (b"batch,bs,seqlen\n1,2,3\n", "'batch' and 'bs' mean the same"),
        (b"title\n\nbatch,seqlen\n1,8.192\n", "line 4: seqlen is '8.192', not a whole"),
        (b"batch,seqlen,causal\n1,2,maybe\n", "not true or false"),
        (b"batch,seqlen\n8e+00,8.19E+03\n", "seqlen is '8.19e.03', not a whole"),
        (b"PK\x03\x04\x00\x00", "save a spreadsheet as CSV"),
        (b"batch,seqlen\n1,2,3\n", "3 values"),
        (b"batch,seqlen\n1,2d64\n", "not a whole number"),
        (b"batch,seqlen\n1,2\n#VALUE!,2\n", "line 3: batch is '#value!'"),
        (b"batch,seqlen,dtype\n1,2,fp32\n", "not bf16 or fp16"),
        (b"\n", "holds no shapes"),
        (b"\x80\x81", "not UTF-8"),
        (b"b1s1\n" * 1_000_001, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_cause(tmp_path, content, cause):
    (tmp_path / "shapes").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        require_covered(read_mix([], [tmp_path / "shapes"]).coverage(), "shapes")


def test_columns_go_by_their_common_names(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "bs,seq_len,kv_len,num_attention_heads,num_key_value_heads,hidden_size,torch_dtype,layer\n"
        "2,16,3.000000e+02,32,8,2048,torch.float16,0\n"
    )
    mix = read_mix([], [path])
    assert mix.workloads == [parse_shape("b2s300q16h32kv8d64-fp16")]
    assert mix.notes == ["These columns were ignored: layer."]


def test_coverage_weighs_calls_by_their_work_and_gives_reasons(tmp_path, kernel):
    (path := tmp_path / "a.csv").write_text(
        "batch,seqlen,head_dim,dtype,calls\n1,1k,64,bf16,2\n1,2k,64,bf16,1\n1,1k,64,fp32,1\n"
        "1,1k,32,bf16,6\n"
    )
    coverage = read_mix([], [path]).coverage(lambda each: kernel.check(each, kernel.info.plain))
    assert [(each.calls, each.share) for each in coverage.covered] == [(1, 0.4), (2, 0.2)]
    assert [each.share for each in coverage.unsupported] == [0.3, 0.1]
    assert [
        "not 32" in coverage.unsupported[0].reason,
        "fp32" in coverage.unsupported[1].reason,
    ] == [True] * 2


@given(st.lists(st.sampled_from(["batch", "seqlen", ",", ";", "\n", '"', "8", "#", " ", "\r"])))
def test_any_table_gives_shapes_or_a_clear_error(tmp_path_factory, words):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text("".join(words))
    try:
        require_covered(read_mix([], [path]).coverage(), path)
    except BadInput as error:
        assert str(path) in str(error)


def test_the_core_suite_is_twelve_distinct_shapes():
    assert len(read_mix(CORE_SUITE).workloads) == 12


@pytest.mark.parametrize("text", ["h32kv8d192dv128w64p16-fp8kv-causal-sinks-softcap2.5-lse", "d64"])
def test_a_workload_is_its_features_and_its_lengths(text):
    shape = parse_shape(f"b2s300q5{text}")
    assert Shape.of(shape.features, 2, 5, 300) == shape
    assert {shape.features, shape.as_batch().features} == {Features(**shape.feature_values())}
    assert Batch.of(shape.features, [(5, 300)] * 2) == shape.as_batch()
