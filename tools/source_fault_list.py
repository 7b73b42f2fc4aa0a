"""The faults that source_faults.py plants. Each slows a kernel down, and leaves its result right.

An edit is a file of `kernels/`, some text that occurs once in it, and what takes its place.
"""

from typing import NamedTuple

Edit = tuple[str, str, str]


class Fault(NamedTuple):
    shape: str
    edits: tuple[Edit, ...]
    held_out: bool = False  # it was written after the analysis was committed


def swap(file: str, old: str, new: str) -> Edit:
    return file, old, new


def ahead_of(file: str, line: str, new: str, indent: int = 8) -> Edit:
    return file, line, f"{new}\n{' ' * indent}{line}"


def behind(file: str, line: str, new: str, indent: int = 8) -> Edit:
    return file, line, f"{line}\n{' ' * indent}{new}"


def without(file: str, line: str, before: str, indent: int = 8) -> Edit:
    """Removes the line that follows `before`."""
    return file, f"{before}\n{' ' * indent}{line}", before


def on(shape: str, *edits: Edit) -> Fault:
    return Fault(shape, edits)


DENSE, SHORT = "b4s4096", "b32s1024-causal"
PREFILL, CAPPED = "4x1024over4096-h32kv8p16-causal", "4x1024over4096-h32kv8p16-causal-softcap50"
DECODE = "1x1over32768-h32kv8p16-causal"
BACKWARD = "b4s4096-causal-bwd"

STEPS, SOFTMAX, MERGE = "lib/steps.py", "lib/softmax.py", "serving/merge.py"
LOADERS, CONSUMER, SCORES = "serving/loaders.py", "backward/consumer.py", "backward/scores.py"
CHAIN, SUMS = "hopper/chain.py", "backward/sums.py"
ACCEPT = "self.lazy_max.accept(weights, scores)"
SLOW_EXP = 'ptx.pure("ex2.approx.f32 {$w0}, {$r0};", Float32, '
FENCE = "cute.arch.fence_acq_rel_gpu()"

FAULTS = {
    "dense-slow-exp": on(DENSE, swap(SOFTMAX, "return ptx.exp2(x)", f"return {SLOW_EXP}x)")),
    "dense-drained": on(DENSE, swap(STEPS, "self.products.wait(leave)", "self.products.wait()")),
    "dense-late-release": on(
        DENSE,
        without(STEPS, "self.k.release()", "self.products.wait(leave)"),
        behind(STEPS, ACCEPT, "self.k.release()"),
    ),
    "dense-unfused": on(
        DENSE,
        swap(
            SOFTMAX,
            "ptx.fma(score, self.scale, -self.row_max[i // 2 % 2])",
            "ptx.multiply(score, self.scale) - self.row_max[i // 2 % 2]",
        ),
    ),
    "dense-late-turn": on(
        DENSE,
        swap(STEPS, "keep_turn=self.plan.late_turn", "keep_turn=True"),
        behind(STEPS, ACCEPT, "self.turn.give()"),
    ),
    "dense-store-wait": on(
        SHORT,
        behind(
            "hopper/epilogue.py",
            "cute.arch.cp_async_bulk_commit_group()",
            "cute.arch.cp_async_bulk_wait_group(0, read=False)",
            12,
        ),
    ),
    "dense-division": on(
        SHORT,
        swap(
            "hopper/epilogue.py",
            "by_row(output, normalizers)",
            "[output[i] / (1 / normalizers[i // 2 % 2]) for i in range(cute.size(output))]",
        ),
    ),
    "dense-always-mask": on(
        SHORT,
        swap(
            "lib/main_loop.py",
            "blocks.mask(scores, blocks.first_key(block), self.plan.tile_n)",
            "blocks.hide(scores, blocks.first_key(block))",
        ),
    ),
    "dense-one-load": on(
        SHORT, behind("hopper/loaders.py", "tma_bar_ptr=full, **everyone)", "channel.wait()")
    ),
    "serving-fence": on(PREFILL, ahead_of(STEPS, ACCEPT, FENCE)),
    "serving-clamp": on(
        PREFILL, swap(SOFTMAX, "return ptx.exp2(x)", "return ptx.exp2(cute.arch.fmin(x, 127.0))")
    ),
    "serving-nap": on(
        PREFILL,
        behind(LOADERS, "self.channel.expect(size)", 'ptx.run("nanosleep.u32 1000;")'),
    ),
    "serving-early-pv-wait": on(
        PREFILL,
        ahead_of(
            STEPS, "weights = self.softmax.weights(scores, slice(early))", "self.products.wait()"
        ),
    ),
    "serving-slow-tanh": on(
        CAPPED,
        swap(
            "serving/scores.py",
            "ptx.tanh(scores[index] * self.cap_scale)",
            "1 - 2 * cute.arch.rcp_approx("
            "1 + ptx.exp2(scores[index] * self.cap_scale * (2 * LOG2_E)))",
        ),
    ),
    "serving-serial-merge": on(
        DECODE,
        swap(MERGE, "const_expr(pieces == AT_ONCE[-1])", "const_expr(each == 1)"),
        swap(MERGE, "range(0, piece.pieces, pieces,", "range(0, piece.pieces, 1,"),
        swap(MERGE, "index, done, pieces, piece.pieces", "index, done, 1, piece.pieces"),
    ),
    "serving-loader-fence": on(DECODE, behind(LOADERS, "self.channel.expect(size)", FENCE)),
    "backward-early-wait": on(
        BACKWARD,
        without(CONSUMER, "self.ds.wait()", 'products.issue_gradient("K", ds, q.slot)'),
        ahead_of(CONSUMER, "self.turn.take()\n        if plan.makes_dv:", "self.ds.wait()"),
    ),
    "backward-narrow-stores": on(
        BACKWARD,
        swap(
            "backward/sums.py",
            "store_shared(self._staging(consumer) + own + index * STRIP_BYTES, strip)",
            "for word, value in enumerate(strip):\n"
            "                    at = self._staging(consumer) + own + index * STRIP_BYTES\n"
            '                    ptx.run("st.volatile.shared.f32 [{$r0}], {$r1};",'
            " at + 4 * word, value)",
        ),
    ),
    "backward-fence": on(
        BACKWARD, ahead_of(CONSUMER, "ptx.arrive(self.ds.full.toint(), 0,", FENCE)
    ),
    "dense-rounded-sums": on(
        DENSE, swap(SOFTMAX, "[w for i, w in", "[w.to(cute.BFloat16).to(Float32) for i, w in")
    ),
    "dense-tile-fence": on(SHORT, ahead_of(CHAIN, "self.await_output()", FENCE)),
    "serving-polynomial": on(
        PREFILL, swap(SOFTMAX, "return ptx.exp2(x)", "return polynomial_exp2(x, 3)")
    ),
    "serving-unused-maximum": on(
        PREFILL,
        behind(
            STEPS,
            "ptx.compute_first(*row_sums(weights))",
            "ptx.compute_first(*(top * top for top in self.softmax.tops(scores)))",
            12,
        ),
    ),
    "backward-division": on(
        BACKWARD,
        swap(
            SCORES,
            "slopes[i] * (dp[i] - delta)",
            "(dp[i] - delta) * cute.arch.rcp_approx(ptx.exp2(-ptx.log2(slopes[i])))",
        ),
    ),
    "backward-adder-nap": on(
        BACKWARD,
        ahead_of(
            SUMS,
            "self._tell(ALLOWED, consumer, count + 1)",
            'ptx.run("nanosleep.u32 1500;")',
            12,
        ),
    ),
    "backward-late-turn": on(
        BACKWARD,
        without(CONSUMER, "self.turn.give()", "products.issue_dq(k.slot, self.ds.slot)"),
        behind(CONSUMER, "self.handoff.give(dq, tile, step)", "self.turn.give()"),
    ),
    "dense-guarded-exp": on(
        DENSE,
        swap(
            SOFTMAX, "return ptx.exp2(x)", "return ptx.select(x < -99.0, Float32(0), ptx.exp2(x))"
        ),
    ),
    "dense-nap": on(DENSE, behind(STEPS, ACCEPT, 'ptx.run("nanosleep.u32 300;")')),
    "serving-slow-pack": on(
        PREFILL,
        swap(
            "lib/products.py",
            "ptx.pack(weights[2 * i], weights[2 * i + 1], self.plan.dtype)",
            'ptx.pure("{ .reg .b16 a, b; cvt.rn.bf16.f32 a, {$r0}; cvt.rz.bf16.f32 b, {$r1};'
            ' mov.b32 {$w0}, { a, b }; }", Int32, weights[2 * i], weights[2 * i + 1])',
        ),
    ),
    "serving-one-load": on(
        PREFILL,
        behind(
            LOADERS,
            "self._copy(item, box * self.plan.box_rows, row, item.kv_head, page)",
            "self.channel.wait()",
        ),
    ),
    "backward-rounded-weights": on(
        BACKWARD,
        swap(
            SCORES,
            "if self.plan.capped else weight",
            "if self.plan.capped else weight.to(cute.BFloat16).to(Float32)",
        ),
    ),
    "backward-handoff-fence": on(
        BACKWARD, ahead_of(SUMS, "self._tell(WRITTEN, consumer, self.passed[0])", FENCE)
    ),
}

# These were written once the analysis was fixed, and it has not been changed to suit them.
HELD_OUT = {
    "dense-squared-exp": on(
        DENSE, swap(SOFTMAX, "return ptx.exp2(x)", "return (root := ptx.exp2(x * 0.5)) * root")
    ),
    "dense-clamped-output": on(
        SHORT,
        swap(
            "hopper/epilogue.py",
            "by_row(output, normalizers)",
            "[cute.arch.fmax(cute.arch.fmin(v, 3e38), -3e38) for v in by_row(output, normalizers)]",
        ),
    ),
    "dense-loader-nap": on(
        SHORT,
        behind(
            "hopper/loaders.py",
            "tma_bar_ptr=full, **everyone)",
            "cute.arch.nanosleep(sleep_time=700)",
        ),
    ),
    "dense-score-fence": on(DENSE, ahead_of(STEPS, "self.lazy_max.prepare(scores)", FENCE)),
    "serving-nan-check": on(
        PREFILL,
        swap(
            SOFTMAX,
            "ptx.fma(score, self.scale,",
            "ptx.fma(ptx.select(score == score, score, Float32(0)), self.scale,",
        ),
    ),
    "serving-late-v-release": on(
        PREFILL,
        without(STEPS, "self.v.release()", "if early:\n            self.products.wait()"),
        behind(STEPS, ACCEPT, "self.v.release()"),
    ),
    "serving-late-turn": on(
        PREFILL,
        swap(STEPS, "keep_turn=self.plan.late_turn", "keep_turn=True"),
        behind(STEPS, "weights = self.softmax.weights(scores, slice(early))", "self.turn.give()"),
    ),
    "backward-clamped-ds": on(
        BACKWARD,
        swap(
            SCORES,
            "slopes[i] * (dp[i] - delta)",
            "slopes[i] * cute.arch.fmax(cute.arch.fmin(dp[i] - delta, 3e38), -3e38)",
        ),
    ),
    "backward-drained": on(
        BACKWARD, swap(CONSUMER, "0 if plan.dp_first else 2 if plan.fold_statistics else 1", "0")
    ),
    "backward-root-of-square": on(
        BACKWARD,
        swap(
            SCORES,
            "if self.plan.capped else weight",
            'if self.plan.capped else ptx.pure("sqrt.approx.ftz.f32 {$w0}, {$r0};", Float32,'
            " weight * weight)",
        ),
    ),
}
FAULTS |= {name: fault._replace(held_out=True) for name, fault in HELD_OUT.items()}
