"""Masks and scores as functions: their tracing, the programs made from them, and their files."""

from dataclasses import replace
from functools import partial, reduce
from itertools import product
from operator import and_

import pytest
import torch
from torch.nn.attention import flex_attention as theirs

import fa4opt
from fa4opt import flash
from fa4opt.core.errors import BadInput
from fa4opt.core.folders import import_from
from fa4opt.flash import fa2, fa3
from fa4opt.flex import flex_attention, position, spans, tree
from fa4opt.kernel import Kernel
from fa4opt.runtime import launchers, reach, tuned
from fa4opt.runtime.bundle import Bundle
from fa4opt.runtime.choices import Card, choose_backward, choose_dense
from fa4opt.variants import eager, files
from fa4opt.variants.program import Captured
from fa4opt.variants.slopes import slope
from fa4opt.variants.store import program_named
from fa4opt.variants.tracing import Blocks, trace
from fa4opt.worker.gate import run_case
from fa4opt.workloads import parse_workload
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.variants import with_variant
from tests import flex_compositions as drawn
from tests import pretend, ragged_stand_in
from tests.flex_evaluation import evaluate
from tests.flex_reference import EXAMPLES, reference
from tests.test_docs import blocks as blocks_in
from tests.test_docs import page

CPU = torch.device("cpu")
ANY_SCORE = torch.tensor(1.0)


def grid(**axes):
    return dict(
        zip(axes, torch.meshgrid(*map(torch.as_tensor, axes.values()), indexing="ij"), strict=True)
    )


def traced(score_mod=None, mask_mod=None):
    name, captured = trace(score_mod, mask_mod, CPU)
    return program_named(name), captured


def attend(work, q, k, v, out, lse, scale, *rest):
    """A dense kernel for the CPU, which runs the call's program."""
    program, captured = program_named(work.variant), rest[-1]
    lengths = {"queries": torch.tensor(q.shape[1]), "keys": torch.tensor(k.shape[1])}

    def score_mod(score, *place):
        return evaluate(
            program.score, captured, dict(zip("bhqk", place, strict=True), score=score, **lengths)
        )

    def mask_mod(*place):
        behind = place[2] + k.shape[1] - q.shape[1] - place[3]
        inside = (behind >= 0) & (behind < (work.window or 2**30)) | (not work.causal)
        return inside & evaluate(
            program.visible, captured, dict(zip("bhqk", place, strict=True), **lengths)
        )

    out.copy_(
        reference(*(t.transpose(1, 2) for t in (q, k, v)), score_mod, mask_mod)[0].transpose(1, 2)
    )


@pytest.fixture
def qkv(monkeypatch, kernel):
    """Operands for calls that run on the CPU."""
    ragged_stand_in.install(monkeypatch, kernel)
    monkeypatch.setattr(
        launchers, "_bound", lambda choice, *_, **__: partial(attend, choice.workload)
    )
    torch.manual_seed(0)
    return [
        torch.randn(2, length, heads, 32).bfloat16()
        for length, heads in ((20, 4), (45, 2), (45, 2))
    ]


def assert_attends(out, qkv, score_mod=None, mask_mod=None):
    expected = reference(*(each.transpose(1, 2) for each in qkv), score_mod, mask_mod)[0]
    torch.testing.assert_close(out.transpose(1, 2).double(), expected, atol=0.02, rtol=0.01)


def test_a_program_and_its_slope_are_those_of_the_function():
    places = grid(b=[0, 1], h=[0, 3], q=range(0, 700, 37), k=range(3, 700, 41))
    scores = torch.randn(places["q"].shape, dtype=torch.float64, generator=torch.manual_seed(0))
    own = eager.Places(*places.values(), 700, 700)
    for seed in range(50):
        score_mod, mask_mod = drawn.composition(seed, CPU)
        program, captured = traced(score_mod, mask_mod)
        run = partial(evaluate, captured=captured, given=places | {"score": scores})
        if mask_mod:
            assert torch.equal(run(program.mask), mask_mod(*places.values()))
        if score_mod:
            torch.testing.assert_close(run(program.score), eager.changed(score_mod, scores, own))
            found = run(slope(program.score)).expand_as(scores)
            torch.testing.assert_close(found, eager.slopes(score_mod, scores, own))


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, q, k: (q - k) // 7 + (q - k) % -5 + (q - k) % 8 + (q - k) // 4 + s,
        lambda s, b, h, q, k: torch.div(q - k, 3, rounding_mode="trunc") + torch.fmod(q - k, 4) * s,
        lambda s, b, h, q, k: 2 ** (-(h + 1) / 2) * (q - k) + s**2 + s.abs() ** 1.5 + (-2.0) ** h,
        lambda s, b, h, q, k: ((q * 2**30).int() ^ (k << 3) >> 1).float().sign() + s.clamp(-1, 0.5),
        lambda s, b, h, q, k: s.tan().tanh() + torch.nn.functional.softplus(s) + s.sinh().relu(),
        lambda s, b, h, q, k: s.masked_fill(q < k, -3.0).where(k > 4, s.exp()) * ANY_SCORE,
    ],
)
def test_operations_mean_what_they_do_in_pytorch(score_mod):
    places = grid(b=[0], h=[0, 1, 2], q=range(12), k=range(12))
    scores = torch.linspace(-1.4, 1.4, 3 * 144, dtype=torch.float64).view(1, 3, 12, 12)
    program, captured = traced(score_mod)
    found = evaluate(program.score, captured, places | {"score": scores})
    torch.testing.assert_close(found, score_mod(scores, *places.values()), atol=1e-5, rtol=1e-5)


def test_the_corners_of_a_block_never_say_what_is_false():
    interval = import_from(Kernel.named("variant").folder, "intervals").interval
    settled = 0
    for seed, size in product(range(0, 50, 2), (8, 50)):
        program, captured = traced(None, drawn.composition(seed, CPU)[1])
        first = grid(b=[1], h=[0, 2], q=range(0, 200, size), k=range(0, 200, size))
        last = {"h_last": first["h"] + 1} | {f"{n}_last": first[n] + size - 1 for n in "qk"}
        always, ever = (
            evaluate(each, captured, first | last) for each in interval(program.mask)[:2]
        )
        seen = evaluate(program.mask, captured, grid(b=[1], h=range(4), q=range(200), k=range(200)))
        seen = seen.view(1, 2, 2, -1, size, 200 // size, size)
        assert not (always & ~seen.all((2, 4, 6))).any() and not (~ever & seen.any((2, 4, 6))).any()
        settled += (always | ~ever).float().mean()
    assert settled > 15


def test_a_mask_is_the_and_of_its_parts():
    folder, split = Kernel.named("variant").folder, 0
    mask_parts = import_from(folder, "roles").mask_parts
    simplified = import_from(folder, "rewrites").simplified
    place = grid(b=[1], h=range(4), q=range(0, 700, 7), k=range(0, 700, 3))
    for mask_mod in (*(drawn.composition(seed, CPU)[1] for seed in range(0, 50, 2)), drawn.nearby):
        program, captured = traced(None, mask_mod)
        rest, parts = mask_parts(simplified(program.mask))
        seen = reduce(and_, (evaluate(each, captured, place) for each in (rest, *parts)))
        assert (seen == evaluate(program.mask, captured, place)).all()
        split += bool(parts)
    assert len(parts) == 2 and split > 1


def test_only_the_form_of_what_is_captured_names_a_program():
    def name(number, table):
        return trace(lambda s, b, h, q, k: s * number + table[(h,) * table.ndim], None, CPU)[0]

    assert name(2.0, torch.zeros(4)) == name(0.5, torch.ones(9))
    others = torch.zeros(4), torch.zeros(4, 4), torch.zeros(4).half()
    assert len({name(2.0, table) for table in others}) == 3


@pytest.mark.parametrize(
    ("score_mod", "what"),
    [
        (lambda s, b, h, q, k: s + torch.lgamma(q), "`lgamma`"),
        (lambda s, b, h, q, k: s if q > k else 0, "`if`"),
        (lambda s, b, h, q, k: s + [1, 2][h], "a Python number"),
        (lambda s, b, h, q, k: s + torch.ones(4, 4)[h].sum(), "`sum` of a whole row"),
        (lambda s, b, h, q, k: s + (torch.ones(4, 4)[q] - torch.ones(4, 4)[k]), "a whole tensor"),
        (lambda s, b, h, q, k: s + torch.ones(4, 4)[q] @ torch.ones(4, 4)[k], "`@`"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_line(score_mod, what):
    with pytest.raises(
        BadInput, match=f"{what}.*test_flex.py:{score_mod.__code__.co_firstlineno}: "
    ):
        traced(score_mod)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, score):
        return score.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ReversedAsItIs(Reversed):
    @staticmethod
    def forward(ctx, score):
        return score


@pytest.mark.parametrize("function, line", [(Reversed, r"score\.clone"), (ReversedAsItIs, "")])
@pytest.mark.parametrize("wrap", [lambda f: f, partial(torch.compile, backend="eager")])
def test_a_gradient_of_the_users_own_is_not_ignored(qkv, wrap, function, line):
    def score_mod(score, b, h, q, k):
        return function.apply(score) / 2

    torch.compiler.reset()
    with pytest.raises(BadInput, match=rf"autograd\.Function.*{line}"):
        wrap(fa4opt.attention)(*qkv, score_mod=score_mod)
    with torch.no_grad():
        assert_attends(fa4opt.attention(*qkv, score_mod=score_mod), qkv, lambda s, *_: s / 2)


def test_windows_chunks_and_alibi_combine_with_functions(qkv):
    slopes = torch.rand(2, 4)

    def alibi(s, b, h, q, k):
        return s - slopes[b, h] * (q + 25 - k).abs()

    def window(b, h, q, k):
        return (q + 25 - k <= 9) & (k - q - 25 <= 3)

    def chunks(b, h, q, k):
        return (q + 25) // 12 == k // 12

    assert_attends(
        fa2.flash_attn_func(*qkv, window_size=(9, 3), alibi_slopes=slopes), qkv, alibi, window
    )
    assert_attends(fa3.flash_attn_func(*qkv, attention_chunk=12), qkv, None, chunks)
    options = {"window": (9, 3), "chunk": 12, "alibi_slopes": slopes}
    out = fa4opt.attention(*qkv, mask_mod=lambda b, h, q, k: k != position(q) - 1, **options)
    assert_attends(
        out, qkv, alibi, theirs.and_masks(window, chunks, lambda b, h, q, k: k != q + 24)
    )
    with pytest.raises(BadInput, match=r"alibi_slopes must be \(heads = 4\)"):
        fa4opt.attention(*qkv, alibi_slopes=torch.ones(3))


def test_spans_and_trees(qkv):
    ids, visible = torch.full((2, 45), -1), torch.rand(20, 20) < 0.5
    mask = spans(ids)
    ids[0, 22:30], ids[1, 30:44] = 0, 3  # the mask holds the tensor, and not its values
    both_ways = (ids[:, 25:, None] == ids[:, None]) & (ids[:, None] >= 0)
    out = flash.flash_attn_func(*qkv, mask_mod=mask)[0]
    assert_attends(out, qkv, None, lambda b, h, q, k: (k <= q + 25) | both_ways[b, q, k])
    whole = torch.cat([torch.ones(20, 25, dtype=torch.bool), visible], 1)
    assert_attends(
        fa4opt.attention(*qkv, mask_mod=tree(visible)), qkv, None, lambda b, h, q, k: whole[q, k]
    )


def test_a_block_mask_decides_where_its_function_is_asked(qkv):
    partial_blocks, full_blocks = (torch.tensor([[[[n, 0, 0]] * 2]]).int() for n in (2, 0))
    one, odd = torch.ones(1, 1, 2).int(), lambda b, h, q, k: k % 2 == 1
    lists = one, partial_blocks, one, full_blocks
    blocks = theirs.BlockMask.from_kv_blocks(*lists, 16, odd, seq_lengths=(20, 45))
    given = [each.transpose(1, 2) for each in qkv]
    out = flex_attention(*given, block_mask=blocks, enable_gqa=True).transpose(1, 2)
    assert_attends(out, qkv, None, lambda b, h, q, k: (k < 16) | (k >= 32) & (k % 2 == 1))
    with pytest.raises(BadInput, match="created for 20 queries and 45 keys"):
        flex_attention(*[given[0]] * 3, block_mask=blocks)


def test_functions_break_no_compiled_graph(qkv):
    table, given = torch.randn(4, 45), [each.transpose(1, 2) for each in qkv]

    def score_mod(score, b, h, q, k):
        return (score / 2 + table[h, k] - table[1][q].to(score.dtype)).where(k != 3, -1.0)

    mask_mod = theirs.or_masks(lambda b, h, q, k: q >= k, lambda b, h, q, k: 40 - k < b)
    blocks = theirs.create_block_mask(mask_mod, 2, None, 20, 45, "cpu", 16)
    compiled = torch.compile(flex_attention, fullgraph=True, backend="eager")
    out = compiled(*given, score_mod, blocks, enable_gqa=True)
    assert_attends(out.transpose(1, 2), qkv, score_mod, mask_mod)


def test_flash_attn_4s_own_form_is_traced(qkv):
    from tests import flex_in_cute as cute_form

    qkv, ids, bias = [qkv[1]] * 3, torch.arange(45) // 20, torch.randn(4, 45)
    functions = {
        name: getattr(cute_form, name) for name in ("score_mod", "score_mod_bwd", "mask_mod")
    }
    out = flash.flash_attn_func(*qkv, **functions, aux_tensors=[ids, bias])[0]
    assert_attends(out, qkv, *cute_form.in_pytorch(ids, bias))
    with pytest.raises(BadInput, match="ignores `causal`"):
        flash.flash_attn_func(*qkv, causal=True, **functions, aux_tensors=[ids, bias])


def test_the_gate_runs_the_files_own_functions():
    (work,) = with_variant([parse_workload("b2s70h4kv2d32")], EXAMPLES / "alibi.py")
    problem = (case := work.target_case()).problem(0, "cpu")
    assert run_case(case, problem, partial(attend, work)).failure() is None
    flat = Captured(tensors=(problem.given.captured.tensors[0].flip(0),))
    assert run_case(case, problem, lambda *given: attend(work, *given, flat)).failure()
    assert work.flops == pytest.approx(parse_workload("b2s70h4kv2d32-causal").flops, rel=0.03)


def test_a_file_for_a_gpu_is_read_without_one(tmp_path):
    file = tmp_path / "my bias.py"
    source = "import torch\nprint(1)\nt = torch.randn(8, device='cuda').cuda()\n"
    source += "def score_mod(s, b, h, q, k):\n    return s + t[h]\n"
    file.write_text(source, encoding="utf-8-sig", newline="\r\n")
    name = files.register(file)
    assert name == files.register(file) and files.load(name).score_mod
    file.write_text("x = 1\ny = z\n")
    with pytest.raises(BadInput, match=r"my bias.py:2: NameError"):
        files.register(file)


def test_a_file_gives_the_same_values_each_time_and_leaves_no_default_changed(tmp_path):
    (file := tmp_path / "bias.py").write_text(
        "import numpy, torch\ntorch.set_default_device('cuda')\ntorch.set_grad_enabled(False)\n"
        "torch.set_default_dtype(torch.bfloat16)\nt = torch.tensor(numpy.random.randn(8))\n"
        "def score_mod(s, b, h, q, k):\n    return s + t[h]\n"
    )
    assert files.register(file) == files.register(file)
    made = torch.ones(1, requires_grad=True) * 2
    assert made.is_cpu and made.requires_grad and made.dtype == torch.float32


def test_a_misspelt_function_is_not_passed_over(tmp_path):
    (file := tmp_path / "both.py").write_text(
        "mask_mod = lambda b, h, q, k: q >= k\nscore_mode = lambda s, b, h, q, k: 2 * s\n"
    )
    with pytest.raises(BadInput, match=r"score_mode, which is not read\. Did you mean score_mod"):
        files.register(file)


def test_what_a_variant_leaves_out_of_a_table_is_said(inline_cli, tmp_path):
    (tmp_path / "t.csv").write_text("shape,calls,dropout\nb1s512,5,0\nb1s2048,1,0.1\n")
    (tmp_path / "m.py").write_text("mask_mod = lambda b, h, q, k: q >= k\n")
    said = inline_cli.error("bench", "--shapes", "t.csv", "--variant", "m.py", "--set", "none=1")
    assert "b1s2048h16kv16d128-bf16: it has dropout" in said and "calls and times" in said


def test_the_guides_variant_builds_and_a_call_gets_its_tuned_config(
    tmp_path, monkeypatch, inline_cli, kernel
):
    (file := tmp_path / "mine.py").write_text(blocks_in(page("guides/variants"), "python")[0])
    built = inline_cli.json("build", "--shape", "b4s8192", "--variant", str(file))
    monkeypatch.setenv("FA4OPT_TUNED", str(tmp_path / "tuned.json"))
    stamp = {"kernel": "variant", "device": "H100", "identity": "", "toolchain": "", "time": ""}
    tuned.save(tuned.Tuned(shape=built["shape"], config={"code_shift": 5}, **stamp))
    functions = files.load(files.register(file))[:2]
    calls = (*functions, CPU), (*functions, CPU, Blocks.stand_in(1, (64, 128)))
    for given, shift in zip((*calls, (None, functions[1], CPU)), (5, 5, 0), strict=True):
        shape = Shape(4, 8192, 8192, variant=trace(*given)[0])
        assert choose_dense(shape, Card(kernel, "H100", 132)).config["code_shift"] == shift


def test_a_bundle_has_both_passes_of_a_variant_with_or_without_a_block_mask(
    tmp_path, monkeypatch, inline_cli, kernel
):
    pretend.install(monkeypatch)
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(reach, "_dense_lengths", list)
    monkeypatch.setattr(reach, "_classes", list)
    file, folder = EXAMPLES / "alibi.py", tmp_path / "bundle"
    inline_cli.json("bundle", "--shape", "b2s512-bwd", "--variant", str(file), "-o", str(folder))
    bundle, card = Bundle(folder), Card(kernel, "H100", 132)
    functions = files.load(files.register(file))[:2]
    for blocks in (None, Blocks.stand_in(1, (128, 128)), Blocks.stand_in(16, (128, 128))):
        shape = Shape(2, 512, 512, variant=trace(*functions, CPU, blocks)[0])
        forward = choose_dense(replace(shape, lse=True), card)
        for choice in (forward, choose_backward(replace(shape, backward=True), card)):
            assert bundle.serving(choice, exactly=True)[0] == choice.config


def test_every_tile_goes_out_once_and_the_short_ones_last():
    call = import_from(Kernel.named("variant").folder, "call")
    causal = torch.arange(32).expand(32, 32)
    entries = (2 * causal).where(causal <= causal.T, call.ABSENT)[:, None].int()
    found = call.Surveyed(entries, torch.zeros(2, 32, dtype=torch.int32))
    order = call._in_order(found, 1, 16, sorted_tiles=40)[-1]
    assert sorted(order.tolist()) == list(range(16 * 32))
    assert order[:29].tolist() == list(range(511, 482, -1))
    assert (order[-48:] % 32).tolist() == [2] * 16 + [1] * 16 + [0] * 16
