"""The attention call that one row of a table describes."""

import ast
import re
from dataclasses import replace
from typing import Any

from fa4opt.core.dtypes import DTYPES
from fa4opt.core.errors import BadInput
from fa4opt.workloads import estimates
from fa4opt.workloads.cells import NO, YES, Row, is_off, number, whole
from fa4opt.workloads.columns import sounds_like_a_feature
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.families import parse_workload
from fa4opt.workloads.features import FLAGS, LATENT_SIZES, SIZES, SUFFIXES, Features
from fa4opt.workloads.mix import Call, Foreign
from fa4opt.workloads.operators import ARGUMENTS, BACKWARD, describe_call, is_known
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import parse_requests

_LETTERS = {"batch": "b", "seqlen": "s", "seqlen_q": "q"}
_LETTERS |= {name: SIZES[name].letters for name in SIZES if name not in ("window", "page_size")}
_OF_PASSES = ("backward", "deterministic")
_ATTENTION = re.compile(r"^batch(prefill|decode|mla)|attention|attn|sdpa|mha")
_OF_LATENT, _SCALED = ("latent", "top_k", "row_scales", "extra_keys"), "fp8_ds_mla"
_SUMS = ("sq", "sk", "sqsq", "sqsk")

_UNMASKED = (*NO, "full", "nomask", "noncausal", "notcausal", "bidirectional")
_CAUSAL = ("causal", "bottomright", "causalbottomright", "lowerright")
_TOP_LEFT = ("topleft", "causaltopleft", "upperleft")
_DENSE = ("", "dense", "contiguous", "bshd", "bhsd", "sbhd")
_PACKED = ("thd", "packed", "ragged", "varlen")
_DECODE, _PREFILL = {"decode", "decoding", "generation"}, {"prefill", "context"}
_FORWARD, _BACKWARD = {"fwd", "forward"}, {"bwd", "backward", "bprop"}
_TRAINING = {"both", "train", "training", "fwdbwd"}
_GROUPINGS = ("mha", "mqa", "gqa", "mla")  # the columns of heads and sizes say the rest


def is_other_work(row: Row) -> bool:
    """Some tools list all their operators in one table."""
    operator = row.text("operator")
    lengths = ("seqlen_k", "requests", "shape")
    named = bool(operator) and not _ATTENTION.search(operator)
    return named and not any(each in row for each in lengths)


def _arguments(row: Row) -> dict[str, Any]:
    try:
        return {each: ast.literal_eval(row.verbatim(each)[:10_000]) for each in ARGUMENTS}
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return {}


class Reading:
    """Builds a row's workload, and gathers what the row asks for that no workload can say."""

    def __init__(self, row: Row) -> None:
        self._row = row
        self.notes: list[str] = []  # what was assumed
        self.estimated = False  # whether the lengths of the requests are estimates
        self.workload: Shape | Batch | None = None  # the nearest one, if the row is not supported
        self._problems: list[str] = []
        self._other_dtype: str | None = None
        self._words: set[str] = set()  # of the columns that name a pass, a phase or a kind
        for meaning in ("pass", "phase", "mode", "kind"):
            words = set(re.findall("[a-z0-9]+", row.text(meaning)))
            self._words |= words
            if sounds_like_a_feature(" ".join(words - _BACKWARD - {*_GROUPINGS, "fwdbwd"})):
                self._not_understood(meaning)
        if "is_prefill" in row:
            self._words.add("prefill" if row.flag("is_prefill") else "decode")

    def calls(self) -> list[Call]:
        """One call, or two for a row that has both passes."""
        row = self._row
        if misspelt := [each for each in row.unknown if each.resembles]:
            guesses = (f"unknown column {c.name!r}. Did you mean {c.resembles}?" for c in misspelt)
            raise BadInput(f"{' '.join(guesses)} If not, remove it")
        recorded = is_known(row.verbatim("operator")) and all(each in row for each in ARGUMENTS)
        if recorded and self._is_backward() == bool(BACKWARD.search(row.verbatim("operator"))):
            # The operator's arguments also tell of masks and windows, which the columns leave out.
            call = describe_call(row.verbatim("operator"), _arguments(row))
            if isinstance(call, Batch):
                self.workload, self.estimated = call, True
            if call.flops:
                return [call]
        work = self._sizes()
        for step in (self._lengths, self._ranks, self._types, self._mask, self._features):
            work = step(work)
        for column, cell in row.unknown.items():
            if column.may_matter and not is_off(cell):
                self._problems.append(
                    f"its {column.name} is {cell[:40]!r}, which may change the work and is not "
                    "understood; remove the column if it does not"
                )
        self.workload, passes = work, self._passes(work)
        if self._problems:
            return [Foreign.like(each, self._problems[0], self._other_dtype) for each in passes]
        return [*passes]

    def _is_latent(self) -> bool:
        """Chosen keys are of a latent cache, if the table gives no size that says otherwise."""
        row = self._row
        unsized = not any(each in row for each in ("head_dim", "hidden_size", "kv_heads", "shape"))
        named = row.is_on("latent") or row.is_on("latent_dim") or self._is_scaled()
        return named or ("top_k" in row and unsized)

    def _is_scaled(self) -> bool:
        return self._row.text("kv_dtype") == _SCALED or self._row.text("dtype") == "fp8ds"

    def _not_understood(self, meaning: str) -> None:
        self._problems.append(f"its {self._row.quoted(meaning)}, which no shape describes")

    def _sizes(self) -> Shape | Batch:
        row = self._row
        sizes = {letter: row.whole(each) for each, letter in _LETTERS.items() if each in row}
        if "seqlen_k" in row:  # beside the keys' own length, a plain length is that of the queries
            if "s" in sizes:
                sizes.setdefault("q", sizes["s"])
            sizes["s"] = row.whole("seqlen_k")
        if "cached" in row and "chunk" in row:
            chunk = row.whole("chunk") or 1  # a decode step has no chunk
            sizes["s"] = row.whole("cached") + chunk
            sizes.setdefault("q", 1 if self._words & _DECODE else chunk)
        if self._words & _DECODE and not self._words & _PREFILL and "s" in sizes:
            sizes.setdefault("q", 1)
        if "hidden_size" in row:
            sizes.setdefault("d", row.whole("hidden_size") // (sizes.get("h") or Features.heads))
        if row.is_on("latent_dim"):
            rope = row.whole("latent_rope_dim") if "latent_rope_dim" in row else 0
            sizes |= {"kv": 1, "d": row.whole("latent_dim") + rope, "dv": row.whole("latent_dim")}
        elif self._is_latent() and "shape" not in row:
            sizes = {SIZES[name].letters: size for name, size in LATENT_SIZES.items()} | sizes
        if "requests" in row:
            parse_requests(row.text("requests"))  # for its error, which names that column's form
        elif "shape" not in row and not {"b", "s"} <= sizes.keys():
            lacking = "length (seqlen)" if "b" in sizes else "batch"
            raise BadInput(f"it gives no {lacking}. If cells were merged, fill them in")
        text = "".join(f"{letter}{size}" for letter, size in sizes.items())
        work = parse_workload(row.text("requests") + row.text("shape") + text)
        if not isinstance(work, Shape | Batch):
            raise BadInput(f"{row.quoted('shape')}, which is not attention")
        return work

    def _lengths(self, work: Shape | Batch) -> Shape | Batch:
        """Benchmarks of ragged batches give a bound and a mean, and draw the lengths at random."""
        row = self._row
        for meaning in ("query_min_fill", "beams"):
            if meaning in row and row.number(meaning) != 1:
                self._not_understood(meaning)
        if isinstance(work, Batch):
            return work
        count, queries, keys = work.batch, work.seqlen_q, work.seqlen_k
        over = None if queries == keys else queries
        if "c_sq" in row or "g_sq" in row:
            sums = ([row.whole(f"{part}_{each}") for each in _SUMS] for part in "cg")
            requests = sum((estimates.from_sums(*each) for each in sums), ())
            self.notes.append(
                "The report does not give the pages or windows of serving calls; none are assumed."
            )
            if not requests:
                self._problems.append("the report does not give its lengths")
                return work
        elif row.flag("random_lengths") and "mean_length" in row:
            mean = row.whole("mean_length")
            if over and "prefill" in row.text("operator"):  # there the mean is of the queries
                over, mean = mean, max(mean, keys // 2)
            longest = min(keys, max(1, over or 1, round(2 * mean * count / (count + 1))))
            requests = estimates.spread(count, mean, longest, over)
        elif "min_fill" in row and (fill := row.number("min_fill")) != 1:
            if not 0 <= fill < 1 or (over and row.text("layout") in _PACKED):
                self._not_understood("min_fill")
                return work
            requests = estimates.spread(count, keys * (1 + fill) / 2, keys, over)
        else:
            if row.flag("random_lengths"):
                self._not_understood("random_lengths")
            return work.as_batch() if row.text("layout") in _PACKED else work
        self.estimated = True
        return replace(work.as_batch(), requests=requests)

    def _ranks(self, work: Shape | Batch) -> Shape | Batch:
        if not self._row.is_on("tp") or (ranks := self._row.whole("tp")) == 1:
            return work
        if work.heads % ranks or (work.kv_heads % ranks and ranks % work.kv_heads):
            self._problems.append(f"its heads cannot be shared evenly among {ranks} ranks")
            return work
        self.notes.append(f"Heads are divided by {self._row.heading('tp')}, for one GPU's work.")
        return replace(work, heads=work.heads // ranks, kv_heads=max(1, work.kv_heads // ranks))

    def _types(self, work: Shape | Batch) -> Shape | Batch:
        row = self._row
        given = next((each for each in ("dtype", "Input type") if each in row), None)
        dtype = row.dtype(given) if given else work.dtype
        if dtype in ("fp8kv", "fp8ds") and (work.dtype == "bf16" or work.wide_queries):
            work, dtype = replace(work, dtype="fp8", wide_queries=True), "fp8"
        if dtype not in DTYPES:
            self._problems.append(f"it is {dtype}, not bf16 or fp16")
            self._other_dtype = dtype
            return work
        if work.dtype not in ("bf16", dtype) or (dtype != "bf16" and "bf16" in row.text("shape")):
            raise BadInput(f"{row.quoted('dtype')}, and {row.quoted('shape')}")
        output = "bf16" if dtype == "fp8" else dtype
        for meaning, usual, what in (("kv_dtype", dtype, "cache"), ("out_dtype", output, "output")):
            if (meaning, dtype, row.text(meaning)) == ("kv_dtype", "bf16", _SCALED):
                work, dtype = replace(work, dtype="fp8", wide_queries=True), "fp8"
                continue
            if row.text(meaning) in ("", "auto", "none") or (other := row.dtype(meaning)) == usual:
                continue
            # The engines round the queries for a latent cache in FP8.
            alike = other == "fp16" or (other == "fp8" and (work.latent or self._is_latent()))
            if not given and meaning == "kv_dtype" and alike:
                return replace(work, dtype=other)
            if (meaning, dtype, other) == ("kv_dtype", "bf16", "fp8"):
                work, dtype = replace(work, dtype=other, wide_queries=True), other
                continue
            self._problems.append(f"its {what} is {other} and its queries are {dtype}")
        return replace(work, dtype=dtype)

    def _causal(self, work: Shape | Batch) -> bool | None:
        """None if the row does not say."""
        row, said = self._row, []
        if "c_sq" in row or "g_sq" in row:  # TraceLens leaves `causal` false for serving calls
            return True
        for meaning in ("causal", "mask"):
            if meaning not in row:
                continue
            cell = row.text(meaning)
            word = cell if cell in YES + NO else re.sub("[-_ ]", "", cell)
            if word in _TOP_LEFT and any(queries != keys for queries, keys in work.lengths):
                self._problems.append("its causal mask is aligned top-left")
            # An `attn_mask` that is simply true is a tensor, which could hold anything.
            yes = YES if meaning == "causal" or row.heading(meaning) == "mask" else ()
            said.append(word in (*yes, *_CAUSAL, *_TOP_LEFT))
            if not said[-1] and word not in _UNMASKED:
                if meaning == "causal":
                    raise BadInput(f"{row.quoted(meaning)}, not true or false")
                self._not_understood(meaning)
        if said == [False, True]:
            raise BadInput(f"{row.quoted('causal')}, but {row.quoted('mask')}")
        if not said and self._words & (_DECODE | _PREFILL) and not work.causal:
            self.notes.append("Rows of prefill or decode that name no mask are taken as causal.")
            return True
        return any(said) if said else None

    def _mask(self, work: Shape | Batch) -> Shape | Batch:
        causal, (before, after) = self._causal(work), self._window()
        if causal is False and re.search("(?<!non)causal", self._row.text("shape")):
            raise BadInput(f"{self._row.quoted('shape')}, but the row says that it is not causal")
        if after == 0:
            causal = True
        if before is None and (after is None or causal):
            return work if causal is None else replace(work, causal=causal)
        # One query at the end of its keys sees the same with a causal mask as without.
        if causal or (causal is None and after is None) or work.max_queries == 1:
            return replace(work, causal=True, window=0 if before is None else before + 1)
        self._problems.append("it has a sliding window that is not causal")
        return replace(work, causal=False, window=0)

    def _window(self) -> tuple[int | None, int | None]:
        """How many keys a query sees before and after its own. None is no limit."""
        row = self._row

        def side(meaning: str, cell: str) -> int | None:
            if cell in ("", "none", "null") or number(cell) == -1:
                return None
            if (keys := whole(cell)) is None:
                raise BadInput(f"{row.quoted(meaning)}, not a number of keys")
            return keys

        cell = row.text("window")
        pair = re.fullmatch(r"[(\[] ?([^,; ]+) ?[,; ] ?([^,; ]+) ?[)\]]", cell)
        if pair := pair or re.fullmatch(r"([^,; ]+) ?[,;] ?(-1|none)", cell):
            return side("window", pair[1]), side("window", pair[2])
        before, after = (side(each, row.text(each)) for each in ("window_left", "window_right"))
        if cell in YES and whole(cell) is None:
            self._problems.append("it has a sliding window, and does not say how long")
        elif row.is_on("window") and cell not in ("full", "global"):
            before = row.whole("window") - 1
        return before, after

    def _features(self, work: Shape | Batch) -> Shape | Batch:
        row = self._row
        for meaning, what in (("dropout", "dropout"), ("bias", "a bias")):
            if row.is_on(meaning):
                self._problems.append(f"it has {what}")
        given: dict[str, Any] = {"page_size": self._page_size() or work.page_size}
        for name in (*SUFFIXES, "wide_queries"):
            if name in SUFFIXES and name in row and getattr(work, name) and not row.is_on(name):
                raise BadInput(f"{row.quoted(name)}, and {row.quoted('shape')}")
            if name in _OF_PASSES or not row.is_on(name):
                continue
            if name in SUFFIXES and name not in FLAGS:
                if row.text(name) in YES and number(row.text(name)) is None:
                    self._problems.append(f"it has a {name}, and does not say at what")
                else:
                    given[name] = (row.whole if name in _OF_LATENT else row.number)(name)
            else:
                given[name] = True
                if row.text(name) not in YES:
                    self._not_understood(name)  # a count of tokens, say, is another thing
        if self._is_latent():
            given |= {"latent": True, "row_scales": work.row_scales or self._is_scaled()}
        of_latent = {name: given.pop(name) for name in _OF_LATENT if name in given}
        work = replace(work, **given)
        try:
            return replace(work, **of_latent)
        except BadInput as error:
            self._problems.append(f"it is latent attention (MLA) or has chosen keys, and {error}")
            return work

    def _page_size(self) -> int:
        row = self._row
        size = row.whole("page_size") if row.is_on("page_size") else 0
        for meaning in ("layout", "kv_layout"):
            if row.text(meaning) == "paged" and not size:
                self._problems.append("it is paged, and does not give its page size")
            elif row.text(meaning) not in (*_DENSE, *_PACKED, "paged", "nhd", "hnd"):
                self._not_understood(meaning)
        # cuDNN's benchmark fills in a page size even where the cache is not paged.
        return 0 if row.text("kv_layout") in ("dense", "contiguous") else size

    def _is_backward(self) -> bool:
        """TraceLens may list a backward pass under its forward operator, with its own kernels."""
        row = self._row
        named = BACKWARD.search(row.text("operator") + row.text("kernels"))
        return bool(self._words & _BACKWARD or named or row.flag("backward"))

    def _passes(self, work: Shape | Batch) -> list[Shape | Batch]:
        row, words = self._row, self._words
        both = words & _TRAINING or (words & _FORWARD and words & _BACKWARD)
        if not (both or self._is_backward()):
            return [work]
        deterministic = work.deterministic or row.flag("deterministic")
        backward = replace(work, backward=True, deterministic=deterministic)
        return [work, backward] if both else [backward]
