"""What the columns of a table mean, judged by their names."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self

from fa4opt.workloads.features import SPELLINGS

# Each meaning, and the other names that it goes by, without case, spaces or punctuation. They
# include the names in the benchmarks of cuDNN's front end and FlashInfer, and TraceLens's reports.
_NAMES = {name: spelling.columns for name, spelling in SPELLINGS.items()} | {
    "name": "label",
    "shape": "workload",
    "requests": "",
    "batch": "b bs bsz batchsize numrequests numseqs",
    "seqlen": "s seq sequence seqlength sequencelength len length nctx ctx context contextlen "
    "contextlength",
    "seqlen_k": "seqlenkv sk skv kvlen klen kseqlen kvseqlen keylen keylength kvlength seqk seqkv "
    "cachelen cacheseqlen kvcachelen",
    "seqlen_q": "sq sqo qlen qolen qseqlen querylen querylength qlength seqq qtokens",
    "hidden_size": "hiddendim dmodel embeddim",
    "latent_dim": "headdimckv",
    "latent_rope_dim": "headdimkpe",
    "tp": "tpsize tensorparallel tensorparallelsize",
    "causal": "iscausal casual",
    "mask": "attnmask attentionmask masktype maskmode attnmasktype",
    "window_left": "windowsizeleft",
    "window_right": "windowsizeright",
    "layout": "qkvlayout qkvformat",
    "kv_layout": "",
    "dtype": "type datatype precision torchdtype qdtype dtypeq dtypeab inputdtype",
    "kv_dtype": "kvcachedtype dtypekv cachedtype cache",
    "wide_queries": "",
    "out_dtype": "odtype outputdtype",
    "pass": "profilepass direction",
    "phase": "stage",
    "mode": "",
    "kind": "attentiontype attntype",
    "dropout": "dropoutp pdropout attentiondropout attndropout",
    "bias": "alibi attnbias hasbias",
    "random_lengths": "randomactualseqlen",
    "mean_length": "avgactualseqlen",
    "min_fill": "kvminfill thdminfill",
    "query_min_fill": "qminfill",
    "operator": "routine",
    "calls": "count ncalls numcalls callcount frequency occurrences",
    "time_ms": "mediantime",
    "time_us": "",
}
_MEANINGS = {
    name: meaning
    for meaning, names in _NAMES.items()
    for name in (meaning.replace("_", ""), *names.split())
}
# These describe a row, and leave its work as it is.
LABELS = ("name", "operator", "kernels", "limit", "time_ms", "time_us", "total_us")

# TraceLens marks what describes the work with a prefix. The rest are measurements, but for these.
_PARAMETER = "param:"
_TRACELENS = {"name": "operator", "namecount": "calls", "kerneltimesum": "total_us"}
_TRACELENS |= {"inputdimsfirst": "Input Dims", "inputtypefirst": "Input type"}
_TRACELENS |= {"concreteinputsfirst": "Concrete Inputs", "paramnq": "seqlen_q"}
_TRACELENS |= {"paramnkv": "seqlen_k", "trunckerneldetails": "kernels"}
_TRACELENS |= {
    f"param{part}{total}": f"{part}_{total}"
    for part in "cg"
    for total in ("sq", "sk", "sqsq", "sqsk")
}

# Serving simulators' own names, by the columns that mark their tables. `cached` keys come before
# those of the row's length, and a `limit` is of the server and not of the call.
_SIMULATORS = {
    ("prefillchunksize", "kvcachesize"): {  # Vidur
        "prefillchunksize": "chunk",
        "kvcachesize": "cached",
        "isprefill": "is_prefill",
        "nembd": "hidden_size",
        "nqhead": "heads",
        "nkvhead": "kv_heads",
        "blocksize": "page_size",
        "numtensorparallelworkers": "tp",
        "maxmodellen": "limit",
        "timestatsattndecodemedian": "time_ms",
        "timestatsattnprefillmedian": "time_ms",
    },
    ("isl", "step", "numkeyvalueheads"): {  # AIConfigurator
        "isl": "chunk",
        "step": "cached",
        "opname": "phase",
        "attndtype": "dtype",
        "beamwidth": "beams",
        "latency": "time_ms",
    },
}

_MEASUREMENT = re.compile(
    r"\b(time|ms|us|ns|secs?|seconds|[tg]?flops?|gbps|[kmg]i?b|bytes|latency|speedup|pct|per"
    r"|name|id|notes?|version|theta)\b|/ ?s\b"
)
_FEATURE = re.compile(
    r"mask|causal|window|sliding|local|chunk|prefix|spars|top ?k|dilat|bias|alibi|slope|softcap"
    r"|sink|dropout|rope|rotary|pos encoding|page|block ?(size|table)|cache|quant|dtype|precision"
    r"|fp[48]|head|seq|batch|token|ragged|varlen|packed|padd|backward|bwd|grad|parallel|latent"
    r"|lora|absorb|linear|score ?mod|\b(q|k|v|kv|qk|qo|len|lens|length|lengths|dim|cap|tp|cp|sp"
    r"|swa|gqa|mqa|mla|groups?|fill|tree|draft|bidirectional)\b"
)


@dataclass(frozen=True)
class Column:
    name: str
    meaning: str | None = None
    resembles: str | None = None  # the meaning that an unknown name may be a misspelling of
    may_matter: bool = False  # an unknown name that sounds like a part of the work

    @classmethod
    def unknown(cls, name: str, present: list[str | None]) -> Self:
        words = _words(name)
        if _MEASUREMENT.search(words):
            return cls(name)
        close = get_close_matches(_squeezed(name), _MEANINGS, 1, 0.85)
        resembles = _MEANINGS[close[0]] if close else None
        if resembles in (*present, *LABELS, "hidden_size", "mode"):  # `model` is no d_model
            resembles = None
        return cls(name, None, resembles, sounds_like_a_feature(name))


def meanings_of(header: list[str]) -> list[str | None]:
    if not any(name.startswith(_PARAMETER) for name in header):
        names = [*map(_squeezed, header)]
        own = next((own for marks, own in _SIMULATORS.items() if {*marks} <= {*names}), {})
        return [own.get(name) or _MEANINGS.get(name) for name in names]
    return [
        _TRACELENS.get(_squeezed(name))
        or (_MEANINGS.get(_squeezed(name[len(_PARAMETER) :])) if _PARAMETER in name else None)
        for name in header
    ]


def read_header(header: list[str]) -> list[Column]:
    meanings = meanings_of(header)
    prefix = _PARAMETER if any(name.startswith(_PARAMETER) for name in header) else ""
    return [
        Column(name, meaning)
        if meaning or not name.startswith(prefix)
        else Column.unknown(name, meanings)
        for name, meaning in zip(header, meanings, strict=True)
    ]


def sounds_like_a_feature(text: str) -> bool:
    return bool(_FEATURE.search(_words(text)))


def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9/]+", " ", name[:100])


def _squeezed(name: str) -> str:
    # A remark in brackets does not count, unless it is the unit of a time.
    name = re.sub(r"^time ?[(\[]([mu]s)[)\]]$", r"time\1", name[:100].replace("µ", "u"))
    return re.sub(r"\(.*?\)|[^a-z0-9]", "", name)
