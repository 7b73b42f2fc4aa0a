"""What an attention computes, apart from its lengths.

A feature is one field of `Features`. Its annotation says how it is written in a shape's text, in a
description and in a table's header, and the readers and writers of all three follow from that.
"""

import math
import re
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

from fa4opt.core.errors import BadInput
from fa4opt.variants.store import NAME as VARIANT_NAME

MAX_SIZE = 2**30
WIDE_WINDOW = 2**14  # a window of this many keys is tuned like none
# Every kernel but the dense one takes these. A new feature is listed by each kernel that has it.
COMMON_FEATURES = ("head_dim_v", "window", "softcap", "sinks")
LATENT_CHANNELS, ROTARY_CHANNELS = 512, 64
# The head size may also be 512, with the rotary channels as the last of V's.
LATENT_SIZES = {
    "kv_heads": 1,
    "head_dim": LATENT_CHANNELS + ROTARY_CHANNELS,
    "head_dim_v": LATENT_CHANNELS,
}
# A key with scales has its rotary channels in bf16, and the others in e4m3. At head size 576 it
# holds a float32 for each run of those. At 512 its scales are bytes, at the end of the page.
SCALED_CHANNELS, PAGE_SCALE_BYTES = 128, 8


class Size(NamedTuple):
    """A whole number, written after its letters, as in `w128`."""

    letters: str
    noun: str
    columns: str = ""  # other names of its column, without case, spaces or punctuation
    phrase: str = ""  # in a description, of a size that is absent at 0


class Suffix(NamedTuple):
    """A flag, written as `-lse`, or a number that is absent at 0, written as `-softcap50`."""

    word: str
    phrase: str
    columns: str = ""


_HEADS = (
    "h hq nh nhead nheads numheads qheads nheadsq numqheads queryheads numqoheads numheadsq headsq "
    "numqueryheads numattentionheads attentionheads"
)
_KV_HEADS = (
    "kv hk hv hkv nkv nkvheads nheadsk nheadskv numkvheads numheadskv headskv numheadsk "
    "keyvalueheads numkeyvalueheads"
)
_HEAD_DIM = "d dh dim hdim dhead headsize headdimension headdimqk qkheaddim dqk dhqk"
_HEAD_DIM_V = "dv dvo dhv hdimv vheaddim headdimvo headsizev valueheaddim"
_WINDOW = "windowsize slidingwindow slidingwindowsize localwindow"
_PAGE_SIZE = "pageblocksize kvpagesize"
_SINKS = "sink hassink hassinks attentionsinks attnsink learnablesink"
_SOFTCAP = "softcapping logitssoftcap logitsoftcap attnlogitsoftcapping"


@dataclass(frozen=True, kw_only=True)
class Features:
    """Keys and descriptions give the fields in this order, so a new one goes last."""

    heads: Annotated[int, Size("h", "heads", _HEADS)] = 16
    kv_heads: Annotated[int, Size("kv", "KV heads", _KV_HEADS)] = 16
    head_dim: Annotated[int, Size("d", "head size", _HEAD_DIM)] = 128
    head_dim_v: Annotated[int, Size("dv", "head size of V", _HEAD_DIM_V)] = 0  # 0 takes `head_dim`
    dtype: str = "bf16"
    wide_queries: bool = False  # in FP8, only K and V are e4m3, and Q stays bf16
    causal: bool = False  # the mask is aligned bottom-right
    # The keys that a query sees, its own included.
    window: Annotated[int, Size("w", "window", _WINDOW, "a window of {}")] = 0
    page_size: Annotated[int, Size("p", "page size", _PAGE_SIZE, "pages of {}")] = 0
    # Each head has one more logit in its denominator.
    sinks: Annotated[bool, Suffix("sinks", "with sinks", _SINKS)] = False
    # Scores become softcap * tanh(score / softcap).
    softcap: Annotated[float, Suffix("softcap", "scores capped at {:g}", _SOFTCAP)] = 0.0
    lse: Annotated[bool, Suffix("lse", "with LSE", "returnlse")] = False
    # A request's rows get the same bits in any batch, and in any chunks.
    batch_invariant: Annotated[bool, Suffix("invariant", "batch-invariant")] = False
    backward: Annotated[bool, Suffix("bwd", "backward", "bwd isbackward")] = False
    deterministic: Annotated[bool, Suffix("deterministic", "deterministic", "deterministicbwd")] = (
        False
    )
    # Of the timed inputs only: scores rise all the way towards the first key.
    rising: Annotated[bool, Suffix("rising", "on rising scores")] = False
    variant: str = ""  # the name of a user's mask and score functions
    # All heads read one cache of latent and rotary channels, whose latent part is also V.
    latent: Annotated[bool, Suffix("mla", "a latent cache", "mla ismla")] = False
    # Each query reads only this many keys, which its caller has chosen.
    top_k: Annotated[int, Suffix("top", "{} chosen keys", "indextopk")] = 0
    row_scales: bool = False  # each key of an FP8 latent cache has its own scales
    # Each query also reads this many chosen keys of a second cache, such as a window's.
    extra_keys: Annotated[int, Suffix("extra", "{} keys of a second cache")] = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "head_dim_v", self._size_of_v())
        if self.heads and (not self.kv_heads or self.heads % self.kv_heads):
            raise BadInput(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        for name in _ABSENT_AT_0:
            if not 0 <= getattr(self, name) <= MAX_SIZE:
                raise BadInput(f"{name} must be from 0 to {MAX_SIZE}, not {getattr(self, name)}")
        if self.window and not self.causal:
            raise BadInput("a window ends at the query's own key, so it needs a causal mask")
        if self.wide_queries and self.dtype != "fp8":
            raise BadInput(f"wide_queries is for an fp8 cache, not {self.dtype}")
        if self.rising and self.dtype == "fp8":
            raise BadInput("e4m3 has too few values for scores that rise all the way")
        if self.latent or self.top_k or self.row_scales or self.extra_keys:
            self._check_latent()

    def _check_latent(self) -> None:
        for name in ("top_k", "extra_keys"):
            if (count := getattr(self, name)) != int(count):
                raise BadInput(f"a query cannot choose {count} keys")
            object.__setattr__(self, name, int(count))
        if not self.latent:
            raise BadInput("chosen keys and fp8ds are for a latent cache (-mla)")
        sizes = {name: getattr(self, name) for name in LATENT_SIZES}
        if sizes not in (LATENT_SIZES, LATENT_SIZES | {"head_dim": LATENT_CHANNELS}):
            raise BadInput("a latent cache has one KV head of size 576 or 512, and 512 for V")
        if self.extra_keys and not self.top_k:
            raise BadInput("keys of a second cache (-extra) go with chosen keys (-top)")
        if self.page_scales and self.page_size % 2:
            raise BadInput("pages that end in their keys' scales need an even size")
        if not self.page_size:
            raise BadInput("a latent cache is paged, so it needs a page size (p)")
        if self.row_scales and not self.wide_queries:
            raise BadInput("a cache whose keys have scales is in fp8, under bf16 queries")

    def _size_of_v(self) -> int:
        return int(self.head_dim_v or self.head_dim)

    @property
    def features(self) -> "Features":
        """Of a workload: all but its lengths."""
        return Features(**self.feature_values())

    def feature_values(self) -> dict[str, Any]:
        return dict(zip(NAMES, _values_of(self), strict=True))

    @property
    def group(self) -> int:
        """Query heads to a KV head."""
        return self.heads // max(1, self.kv_heads)

    @property
    def query_dtype(self) -> str:
        return "bf16" if self.wide_queries else self.dtype

    @property
    def output_dtype(self) -> str:
        return "bf16" if self.dtype == "fp8" else self.dtype

    @property
    def key_width(self) -> int:
        """The elements in a stored key."""
        if not self.row_scales:
            return self.head_dim
        scales = PAGE_SCALE_BYTES if self.page_scales else 4 * LATENT_CHANNELS // SCALED_CHANNELS
        return self.head_dim + ROTARY_CHANNELS + scales

    @property
    def page_scales(self) -> bool:
        """Whether the keys' scales are at the end of each page, as in DeepSeek-V4."""
        return self.row_scales and self.head_dim == LATENT_CHANNELS

    @property
    def runs_as_batch(self) -> bool:
        """Whether it needs the arguments of a ragged batch: dense ones have no place for these."""
        return bool(self.sinks or self.page_size or self.batch_invariant) and not self.backward

    def further_call(self, **changes: Any) -> "Features":
        """Over more keys, to be merged with this call by LSE. A sink counts in only one of them."""
        return replace(self, lse=True, sinks=False, **changes)

    def first_visible_key(self, queries: int, keys: int) -> int:
        """No query of such a request sees a key before this one."""
        return max(0, keys - queries - self.window + 1) if self.window else 0

    def feature_coordinates(self) -> tuple[float, ...]:
        """How much each feature sets workloads apart, for choosing a tuned config."""
        size = octave(self.head_dim)
        return (
            100 * size,
            50 * (octave(self.head_dim_v) - size),
            100 * self.backward,
            20 * (self.backward and self.deterministic),
            5 * (self.backward and self.group > 1),
            100 * (self.dtype == "fp8") + 50 * self.wide_queries,
            10 * self.causal,
            3 * self.batch_invariant,
            3 * bool(self.softcap),
            50 * bool(self.top_k) + 25 * self.row_scales + 12 * bool(self.extra_keys),
            self.page_size and 2 + octave(self.page_size) / 4,
            self.window and max(0, octave(WIDE_WINDOW) - octave(self.window)) / 2,
        )

    def text(self, causal: bool) -> str:
        """What `read_features` reads back, given the same `causal`."""
        sizes = {name: getattr(self, name) for name in SIZES}
        if self.head_dim_v == self.head_dim:
            del sizes["head_dim_v"]
        if self.latent:
            sizes = {name: size for name, size in sizes.items() if size != LATENT_SIZES.get(name)}
        words = ["fp8ds" if self.row_scales else "fp8kv" if self.wide_queries else self.dtype]
        if self.causal or causal:
            words.append("causal" if self.causal else "noncausal")
        for name, suffix in SUFFIXES.items():
            if value := getattr(self, name):
                number = "" if name in FLAGS else f"{Decimal(str(value)).normalize():f}"
                words.append(suffix.word + number)
        if self.variant:
            words.append(f"variant{self.variant}")
        shown = (name for name in sizes if sizes[name] or name not in _ABSENT_AT_0)
        return "-".join(["".join(f"{SIZES[name].letters}{sizes[name]}" for name in shown), *words])

    @property
    def description(self) -> str:
        size_of_v = f" ({self.head_dim_v} for V)" if self.head_dim_v != self.head_dim else ""
        scales = " with scales" if self.row_scales else ""
        parts = [
            f"{self.heads} heads ({self.kv_heads} KV) of size {self.head_dim}{size_of_v}",
            f"bf16 queries over an fp8 cache{scales}" if self.wide_queries else self.dtype,
            "causal" if self.causal else "not causal",
        ]
        for name, spelling in SPELLINGS.items():
            if spelling.phrase and (value := getattr(self, name)):
                parts.append(spelling.phrase.format(value))
        if self.variant:
            parts.append(f"the variant {self.variant}")
        return ", ".join(parts)


NAMES = tuple(field.name for field in fields(Features))
SPELLINGS: dict[str, Size | Suffix] = {
    field.name: spelling
    for field in fields(Features)
    for spelling in getattr(field.type, "__metadata__", ())
}
SIZES = {name: each for name, each in SPELLINGS.items() if isinstance(each, Size)}
SUFFIXES = {name: each for name, each in SPELLINGS.items() if isinstance(each, Suffix)}
FLAGS = tuple(name for name in SUFFIXES if getattr(Features, name) is False)
LENGTHS = {"batch": Size("b", "batch"), "keys": Size("s", "length")}
LENGTHS["queries"] = Size("q", "query length")

_values_of = attrgetter(*NAMES)
_ABSENT_AT_0 = tuple(n for n in SPELLINGS if n not in FLAGS and getattr(Features, n) == 0)
_TYPES, _MASKS = ("fp16", "bf16", "fp8", "fp8kv", "fp8ds"), ("causal", "noncausal")
_BY_WORD = {suffix.word: name for name, suffix in SUFFIXES.items()}
_BY_LETTERS = {size.letters: (name, size.noun) for name, size in (LENGTHS | SIZES).items()}
_VARIANT = re.compile(rf"[-_ ]*variant({VARIANT_NAME})")
_TOKEN = re.compile(
    r"[-_ ]*(?:(fp8kv(?![0-9])|fp8ds|fp8|fp16|bf16|causal|noncausal|{flags})"
    r"|({numbers})([0-9]+(?:\.[0-9]+)?)(k(?!v))?|({sizes})([0-9]+)(k(?!v))?)".format(
        flags="|".join(word for word, name in _BY_WORD.items() if name in FLAGS),
        numbers="|".join(word for word, name in _BY_WORD.items() if name not in FLAGS),
        sizes="|".join(_BY_LETTERS),
    )
)


def octave(size: int) -> float:
    return math.log2(size or 1)


def read_features(rest: str, causal: bool) -> tuple[Features, dict[str, int]]:
    """The features that lower-case text gives, and those of `LENGTHS` that it gives.

    `causal` is the mask of a text that names none.
    """
    given: dict[str, Any] = {}
    words: set[str] = set()
    if named_variant := _VARIANT.search(rest):
        given["variant"], rest = named_variant[1], _VARIANT.sub("-", rest, count=1).rstrip("-")
    while rest:
        if not (token := _TOKEN.match(rest)):
            raise BadInput(f"cannot read {rest[:200]!r}")
        word, numbered, number, its_kilo, letters, digits, kilo = token.groups()
        rest = rest[token.end() :]
        if word:
            words.add(word)
        elif numbered:
            if _BY_WORD[numbered] in given:
                raise BadInput(f"it gives the {numbered} twice")
            given[_BY_WORD[numbered]] = float(number) * (1024 if its_kilo else 1)
        else:
            name, noun = _BY_LETTERS[letters]
            if name in given:
                raise BadInput(f"it gives the {noun} ({letters}) twice")
            given[name] = int(digits) * (1024 if kilo else 1)
            least = 0 if name in SIZES and SIZES[name].phrase else 1
            if not least <= given[name] <= MAX_SIZE:
                raise BadInput(f"the {noun} ({letters}) must be from {least} to {MAX_SIZE}")
    for choices in (_TYPES, _MASKS):
        if len(named := [word for word in choices if word in words]) > 1:
            raise BadInput(f"it is both {named[0]} and {named[1]}")
    lengths = {name: given.pop(name) for name in LENGTHS if name in given}
    given = (LATENT_SIZES if "mla" in words else {}) | given
    given.setdefault("kv_heads", given.get("heads", Features.heads))
    given |= {name: True for word, name in _BY_WORD.items() if word in words}
    dtype = next((word for word in _TYPES if word in words), Features.dtype)
    causal = "noncausal" not in words and bool(causal or given.get("window") or "causal" in words)
    wide = dtype in ("fp8kv", "fp8ds")
    given |= {"dtype": "fp8" if wide else dtype, "wide_queries": wide, "row_scales": "ds" in dtype}
    return Features(**given, causal=causal), lengths
