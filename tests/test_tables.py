"""Tables as people and other tools' benchmarks write them. The values here are made up."""

import csv
import io
from pathlib import Path

import pytest

from fa4opt.core.errors import BadInput
from fa4opt.workloads import parse_workload
from fa4opt.workloads.lists import names_a_file, read_mix
from fa4opt.workloads.suites import CORE_SUITE, name_of, title_of
from fa4opt.workloads.table import parse_table


def read(text):
    return parse_table(text, "the table")


def table(*rows):
    file = io.StringIO()
    writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
    writer.writeheader()
    writer.writerows(rows)
    return read(file.getvalue())


def with_cells(cells):
    return table({"batch": 2, "seqlen": 512, "heads": 8} | cells)


def shapes(*texts):
    return [*map(parse_workload, texts)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"dropout": "0.00", "window_size": "(-1, -1)", "softcap": "0e0", "alibi": "None"}, ""),
        ({"window_size": "[None, None]", "kv_cache_dtype": "auto", "tp": 1, "sinks": "NaN"}, ""),
        ({"attn_mask": "no_mask", "deterministic": "True", "mode": "eager"}, ""),
        ({"attn_mask": "top_left"}, "-causal"),
        ({"attn_mask": "bottom_right", "q_len": 4}, "q4-causal"),
        ({"causal": "yes", "attn_mask": "None"}, "-causal"),
        ({"window_size": "(-1, 0)"}, "-causal"),
        ({"window_size": "(127, 0)"}, "w128"),
        ({"window_size": "(127, -1)", "causal": 1}, "w128"),
        ({"window_left": 127, "causal": 0, "q_len": 1}, "q1w128"),
        ({"sliding_window_size": "128.0"}, "w128"),
        ({"head_dim_qk": 192, "v_head_dim": 128}, "d192dv128"),
        ({"softcap": "2,5", "sinks": "TRUE", "page_size": 16}, "p16-sinks-softcap2.5"),
        ({"page_size": 16, "kv_layout": "dense"}, ""),
        ({"dtype": "torch.float8_e4m3fn", "kv_dtype": "fp8", "out_dtype": "bfloat16"}, "-fp8"),
        ({"kv_cache_dtype": "fp8"}, "-fp8kv"),
        ({"backward": "true"}, "-bwd"),
        ({"profile_pass": "bwd", "deterministic_bwd": "True"}, "-bwd-deterministic"),
        ({"phase": "decode"}, "q1-causal"),
        ({"return_lse": 1, "batch_size": 2}, "-lse"),
    ],
    ids=str,
)
def test_a_column_that_changes_the_work_is_understood(cells, expected):
    assert list(with_cells(cells).calls) == shapes(f"b2s512h8{expected}")


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"attn_mask": "top_left", "q_len": 4}, "aligned top-left"),
        ({"attn_mask": "True"}, "attn_mask is 'true'"),
        ({"mask": "padding"}, "mask is 'padding'"),
        ({"window_size": "(64, 64)"}, "window that is not causal"),
        ({"window": 64, "causal": "no"}, "window that is not causal"),
        ({"sliding_window": "yes"}, "does not say how long"),
        ({"dtype": "fp16", "kv_cache_dtype": "fp8"}, "its cache is fp8 and its queries are fp16"),
        ({"data_type": "mxfp8"}, "it is mxfp8"),
        ({"kind": "mla_absorbed"}, "kind is 'mla_absorbed'"),
        ({"kv_layout": "paged"}, "does not give its page size"),
        ({"sinks": 4}, "sinks is '4'"),
        ({"tp": 3}, "evenly among 3 ranks"),
        ({"dropout_p": "1e-1"}, "dropout"),
        ({"index_topk": 64}, "has chosen keys, and a latent cache is paged"),
        ({"attention_chunk_size": 64}, "may change the work"),
        ({"Prefix Len": 64}, "may change the work"),
        ({"block_size": 16}, "may change the work"),
    ],
    ids=str,
)
def test_a_column_that_is_not_understood_makes_its_row_unsupported(cells, reason):
    coverage = with_cells(cells).coverage()
    assert not coverage.covered
    assert reason in coverage.unsupported[0].reason


def test_measurements_and_features_that_are_off_are_ignored_by_name():
    mix = with_cells({"bwd_time_ms": 3, "tokens/s": 9, "kv_cache_gb": 2, "rotary": "false"})
    assert mix.workloads == shapes("b2s512h8")
    assert mix.notes == ["These columns were ignored: bwd_time_ms, tokens/s, kv_cache_gb, rotary."]


def test_heads_are_shared_among_tensor_parallel_ranks():
    mix = with_cells({"kv_heads": 2, "hidden_size": 512, "tp": 4})
    assert mix.workloads == shapes("b2s512h2kv1d64")
    assert "divided by tp" in mix.notes[0]


def test_all_misspelt_columns_are_named_at_once():
    with pytest.raises(BadInput, match=r"'head_dimm'. Did you mean head_dim\?.*mean window\?"):
        with_cells({"head_dimm": 64, "windoww": 8})


@pytest.mark.parametrize(
    "rows",
    [
        '8,4096,"open\n4,2048,x\n2,1024,y\n',
        '8,4096,"open\n4,2048,x\n2,1024,"y"\n',
        '8,4096,"open\n4,2048,a 5" screen\n',
        '8,4096,"open',
        '8,4096,"open\n' + "4,2048,x\n" * 20_000,
    ],
    ids=range(5),
)
def test_an_open_quote_is_refused_with_its_line(rows):
    with pytest.raises(BadInput, match="line 3: a quote"):
        read("batch,seqlen,note\n1,1,first\n" + rows)


def test_a_note_may_have_several_lines_and_commas():
    mix = read('note,batch,seqlen\n"slow,\nthen, fast, again",8,4096\n"b" ,4,2048\n')
    assert mix.workloads == shapes("b8s4096", "b4s2048")


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"heads": "NaN"}, "heads is 'nan', not a whole number"),
        ({"batch": ""}, "it gives no batch"),
        ({"window": "1.024"}, "window is '1.024', not a whole number"),
        ({"causal": "no", "mask": "causal"}, "causal is 'no', but mask is 'causal'"),
    ],
    ids=str,
)
def test_a_doubtful_cell_is_refused(cells, cause):
    with pytest.raises(BadInput, match=f"line 2: {cause}"):
        with_cells(cells)


def times_of(separator, *cells):
    rows = (f'{size}{separator}8{separator}"{cell}"' for size, cell in enumerate(cells, 1))
    return [*read("\n".join([separator.join(["batch", "s", "time_us"]), *rows])).gpu_us.values()]


@pytest.mark.parametrize(
    ("separator", "cells", "times"),
    [
        (",", ("14,500", "900"), [14500, 900]),
        (",", ("14,500", "0,900"), [14.5, 0.9]),
        (",", ("1,014,500.5", "1 200"), [1014500.5, 1200]),
        (";", ("14.500,25", "1.200"), [14500.25, 1200]),
        (";", ("14,500", "1,200"), [14.5, 1.2]),
        ("\t", ("14.500", "900"), [14.5, 900]),
        ("\t", ("14,500", "900.5"), [14500, 900.5]),
    ],
    ids=str,
)
def test_times_are_read_with_the_decimal_mark_that_their_column_shows(separator, cells, times):
    assert times_of(separator, *cells) == times


def test_a_number_that_could_be_a_fraction_or_thousands_is_refused():
    for separator, cell in ((";", "14,500"), (";", "14.500"), ("\t", "14,500")):
        with pytest.raises(BadInput, match=f"{cell} could be a fraction or thousands"):
            times_of(separator, cell, "900")
    with pytest.raises(BadInput, match="softcap is '2,500'"):
        with_cells({"softcap": "2,500"})


def test_a_large_table_from_vidur_is_read(tmp_path):
    header = (
        "time_stats.attn_decode.median,time_stats.attn_prefill.median,n_embd,n_q_head,n_kv_head,"
        "block_size,num_tensor_parallel_workers,max_model_len,batch_size,prefill_chunk_size,"
        "kv_cache_size,is_prefill,attention_backend\n"
    )
    rows = (
        "0.02,,8192,64,8,16,2,4096,5,0,32,False,{0}\n,0.5,8192,64,8,16,2,4096,1,64,128,True,{0}\n"
    )
    (path := tmp_path / "attention.csv").write_text(header + rows.format("x" * 3000) * 200)
    assert path.stat().st_size > 2**20
    decode, chunk = shapes("b5s33q1h32kv4p16-causal", "b1s192q64h32kv4p16-causal")
    assert read_mix([], [path]).gpu_us == pytest.approx({decode: 4000, chunk: 100_000})


def test_a_table_from_aiconfigurator_is_read():
    row = {"op_name": "context_attention", "batch_size": 4, "isl": 128, "num_heads": 8, "step": 0}
    row |= {"num_key_value_heads": 2, "beam_width": 1, "attn_dtype": "bfloat16", "latency": 2}
    decode = row | {"op_name": "generation_attention", "step": 7, "kv_cache_dtype": "fp8"}
    mix = table(row, decode, decode | {"beam_width": 4})
    assert mix.workloads == shapes("b4s128h8kv2-causal", "b4s135q1h8kv2-causal-fp8kv")
    assert "beam_width is '4'" in mix.coverage().unsupported[0].reason


def test_a_table_may_be_pasted_from_markdown():
    assert read("```csv\nbatch,seqlen\n8,64\n```\n").workloads == shapes("b8s64")


def test_merged_cells_take_the_defaults_and_are_reported():
    mix = read("batch,seqlen,heads,causal,window\n8,1k,32,true,64\n8,2k,,,\n")
    assert mix.workloads == shapes("b8s1kh32w64", "b8s2k")
    assert mix.notes[0].startswith(
        "Blank cells take their defaults: heads, causal, window, on line 3."
    )


CUDNN = {"model_name": "toy", "backend": "lib", "data_type": "bfloat16", "batch_size": 1}
CUDNN |= {"num_q_heads": 8, "num_kv_heads": 2, "head_dim_qk": 128, "head_dim_vo": 128}


def test_a_cudnn_training_benchmark_is_read_with_its_masks_passes_and_times(kernel):
    row = CUDNN | {"attn_mask": "top_left", "q_seqlen": 1024, "kv_seqlen": 1024, "time_ms": 1.0}
    row |= {"profile_pass": "fwd", "layout": "bshd", "success": "True", "num_iterations": 10}
    mix = table(
        row,
        row | {"attn_mask": "no_mask", "time_ms": 3.0},
        row | {"sliding_window_size": 256},
        row | {"head_dim_qk": 192},
        row | {"profile_pass": "bwd", "time_ms": 4.0},
    )
    features = ("-causal", "", "w256", "d192dv128-causal", "-causal-bwd")
    assert mix.workloads == shapes(*(f"b1s1kh8kv2{each}" for each in features))
    coverage = mix.coverage(kernel.require_supported)
    assert (coverage.basis, [each.share for each in coverage.covered]) == ("GPU time", [0.3, 0.1])
    assert len(coverage.unsupported) == 3

    both = table(row | {"profile_pass": "both", "layout": "thd"})
    assert both.workloads == shapes("1x1024-h8kv2", "1x1024-h8kv2-bwd")


def test_a_cudnn_inference_benchmark_is_read_with_its_pages_and_fill():
    row = CUDNN | {"phase": "generation", "kv_cache_dtype": "bfloat16", "batch_size": 16}
    row |= {"q_tokens": 2, "kv_len": 4096, "kind": "gqa", "page_size": 64, "kv_min_fill": 1.0}
    mix = table(
        row | {"kv_layout": "dense", "phase": "context", "time_ms": 1},
        row | {"kv_layout": "paged", "time_ms": "inf"},
        row | {"kv_layout": "paged", "kv_min_fill": 0.25, "time_ms": 1},
    )
    *equal, ragged = mix.workloads
    assert equal == shapes("b16s4kq2h8kv2-causal", "b16s4kq2h8kv2p64-causal")
    assert (ragged.max_keys, ragged.total_queries, mix.estimated) == (4096, 32, {ragged})
    assert ragged.total_keys == pytest.approx(16 * 4096 * 0.625, rel=0.01)
    assert "The times are not used: there is none on line 3." in mix.notes


def test_a_flashinfer_benchmark_gives_its_attention_rows():
    row = {"routine": "BatchDecodeWithPagedKVCacheWrapper", "median_time": 0.5, "batch_size": 8}
    row |= {"s_qo": 1, "s_kv": 2048, "num_qo_heads": 32, "num_kv_heads": 8, "page_size": 16}
    row |= {"causal": False, "q_dtype": "torch.float16", "kv_dtype": "torch.float16"}
    row |= {"random_actual_seq_len": False, "avg_actual_seq_len": 2048, "no_cuda_graph": False}
    prefill = {"routine": "BatchPrefillWithRaggedKVCacheWrapper", "s_qo": 2048, "page_size": 0}
    prefill |= {"causal": True, "random_actual_seq_len": True, "avg_actual_seq_len": 700}
    mix = table(
        row | {"head_dim_qk": 64},
        row | prefill,
        row | {"routine": "BatchMLAPagedAttentionWrapper", "head_dim_ckv": 512, "head_dim_kpe": 64},
        {"routine": "apply_rope", "batch_size": 4, "seq_len": 64, "head_dim": 64, "top_k": 2},
    )
    decode, prompts, latent = mix.workloads
    assert [decode] == shapes("b8s2kq1h32kv8d64p16-fp16")
    assert prompts.total_queries == prompts.total_keys == pytest.approx(8 * 700, rel=0.01)
    assert [latent] == shapes("b8s2kq1h32p16-fp16-mla")
    assert "Rows that are not attention were left out (1): apply_rope." in mix.notes
    assert mix.gpu_us[decode] == 500


def test_a_tracelens_report_is_read_with_its_counts_times_and_arguments():
    sizes = {"B": 2, "N_Q": 64, "H_Q": 8, "N_KV": 256, "H_KV": 2, "d_h_qk": 64, "d_h_v": 64}
    sizes |= {"dropout": 0.0, "causal": False, "dtype_A_B": ("c10::Half", "c10::Half")}
    row = {f"param: {name}": value for name, value in sizes.items()}
    row |= {"name": "lib::fmha_fwd", "name_count": 12, "Kernel Time (µs)_sum": 30.0}
    row |= {"Kernel Time (µs)_mean": 2.5, "num_kernels": 1, "Input Strides_first": [[1]]}
    masked = {"name": "aten::scaled_dot_product_attention", "Input type_first": ["c10::Half"] * 4}
    masked["Input Dims_first"] = [[2, 8, 64, 64]] * 4 + [[], []]
    masked["Concrete Inputs_first"] = ["", "", "", "", "0.", "False"]
    sums = {"c_sq": 200, "c_sk": 600, "c_sqsq": 20_000, "c_sqsk": 60_000}
    sums |= {"g_sq": 4, "g_sk": 4000, "g_sqsq": 4, "g_sqsk": 4000}
    serving = {f"param: {name}": value for name, value in sums.items()}
    backward = {"trunc_kernel_details": [{"name": "flash_bwd_kernel"}]}
    mix = table(row, row | backward, row | masked, row | serving)
    dense = "b2s256q64h8kv2d64-fp16"
    assert mix.workloads == shapes(dense, f"{dense}-bwd", "2x100over300+4x1over1000-h8kv2d64-fp16")
    assert {(mix.calls[each], mix.gpu_us[each]) for each in mix.calls} == {(12, 30)}
    assert mix.coverage().unsupported[0].reason == "it has a mask or bias tensor"


def test_requests_are_causal_unless_a_column_says_no_and_names_keep_their_case():
    mix = read(
        "Name;Heads;Causal;Page size;Requests\nA [b];8;;16;2 x 1 over 1k..2k\nB;8;no;0;3 x 9"
    )
    paged, packed = mix.workloads
    assert [paged, packed] == shapes("2x1over1k..2k-h8p16-causal", "3x9-h8-noncausal")
    assert mix.names == {paged: "A [b]", packed: "B"}


def test_a_table_of_too_many_requests_is_refused():
    with pytest.raises(BadInput, match=r"line 10: .* limit of 500,000 requests"):
        read("requests\n" + "60000 x 1 over 64\n" * 1000)


def test_shares_follow_the_roofline():
    """The prompt has 256 times the FLOPs of the decode step, which has more bytes to read."""
    coverage = read("b1s4k\nb16s4kq1").coverage()
    decode_us, prompt_us = 16 * 4097 * 16 * 512 / 3.1e6, 4 * 16 * 128 * 4096**2 / 850e6
    assert coverage.basis == "roofline time"
    assert coverage.covered[0].share == pytest.approx(decode_us / (decode_us + prompt_us))


def test_suites_and_their_rows_go_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    core, serving, model = (read_mix([], [Path(name)]) for name in ("core", "serving", "model"))
    assert core.workloads == shapes(*CORE_SUITE)
    assert len(serving.names) == len(model.names) == 12 and not serving.notes + model.notes
    for workload, name in (serving.names | model.names).items():
        assert (parse_workload(name), name_of(workload.key)) == (workload, name)
    assert title_of(parse_workload("decode-one").key).startswith("decode-one (1x1over32768")
    assert shapes("Decode-Small") == shapes("8x1over512..4096-h32kv8d128p16")
    assert shapes("gemma2-softcap") == shapes("4x1k..8k-h32kv16w4kp16-softcap50")
    with pytest.raises(BadInput, match="Did you mean decode-small"):
        parse_workload("decode-smal")
    Path("serving").write_text("b1s1")
    assert read_mix([], [Path("serving")]).workloads == shapes("b1s1")


def test_a_range_of_lengths_is_not_taken_for_a_file():
    words = ("8x256..4096-softcap2.5", "decode-one", "serving", "2024.csv", "a/b")
    assert [*map(names_a_file, words)] == [False, False, True, True, True]


def test_the_shapes_command_gives_names_features_and_reasons(inline_cli):
    found = inline_cli.json("shapes", "b1s8", "model", "decode-one", "--kernel", "hopper")
    rows = {row["name"]: row for row in found["shapes"]}
    fields = ("head_dim_v", "window", "page_size", "softcap", "sinks", "backward", "requests")
    assert [rows[None][each] for each in fields] == [128, 0, 0, 0, False, False, None]
    assert [rows["gpt-oss-window"][each] for each in fields[:-1]] == [64, 128, 16, 0, True, False]
    assert rows["decode-one"]["requests"] == [[1, 32768]]
    reasons = {each["name"]: each["reason"] for each in found["unsupported"]}
    assert "the hopper kernel does not support" in reasons["fp8-decode"]
