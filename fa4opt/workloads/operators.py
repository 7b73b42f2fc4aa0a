"""What the arguments of an attention operator in a PyTorch profile say about its shape."""

import re
from dataclasses import replace
from typing import Any

from fa4opt.core.dtypes import DTYPES
from fa4opt.core.errors import BadInput
from fa4opt.workloads import estimates
from fa4opt.workloads.cells import dtype_named
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.features import (
    FLAGS,
    LATENT_CHANNELS,
    LATENT_SIZES,
    MAX_SIZE,
    ROTARY_CHANNELS,
)
from fa4opt.workloads.latent_calls import describe_latent
from fa4opt.workloads.mix import Call, Foreign
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.signatures import (
    D_OUT_FIRST,
    FLASHINFER_LEADING,
    LATENT_SIGNATURES,
    SIGNATURES,
    flashinfer_roles,
)

ARGUMENTS = ("Input Dims", "Input type", "Concrete Inputs")  # what a profile keeps of a call
BACKWARD = re.compile(r"backward|bwd|bprop", re.IGNORECASE)

_TENSORS = {
    "mask": "a mask or bias tensor",
    "bias": "a bias",
    "latent": "a second query, as in latent attention (MLA)",
    "gather": "a sparse choice of keys",
    "left_pad": "keys that are padded on the left",
    "rotary": "a rotary embedding inside it",
}
_KEEP_LSE = ("fa4opt::trainable",)
_NUMBERS = {"dropout": "dropout", "chunk": "a mask of chunks"}
_VARIANTS = {"use_logits_cap_True": "soft-capping of a size that is not read"}
_VARIANTS |= {"posenc_1": _TENSORS["rotary"], "posenc_2": "a bias"}


def is_known(name: str) -> bool:
    return name in SIGNATURES or name in LATENT_SIGNATURES or flashinfer_roles(name) is not None


def hides_window(name: str) -> bool:
    """The profiler does not record an argument that is a tuple."""
    return name in SIGNATURES and "unseen_window" in SIGNATURES[name][1]


def describe_call(name: str, arguments: dict[str, Any], backward: bool = False) -> Call:
    """A `Batch` has estimated lengths: a profile holds the sizes of tensors, not their values.

    With `backward`, the result is the backward pass of this forward call.
    """
    if not arguments.get("Input Dims"):
        return Foreign(name, "no shapes were recorded; profile with record_shapes=True")
    try:
        if name in LATENT_SIGNATURES:
            return describe_latent(name, arguments)
        return _describe(_Arguments(name, arguments), backward or bool(BACKWARD.search(name)))
    except BadInput as error:
        return Foreign(name, str(error))
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return Foreign(name, "its arguments are not as this version of fa4opt knows them")


def dtype_of(recorded: object) -> str:
    return dtype_named(str(recorded)) or str(recorded).removeprefix("c10::").lower()


class _Arguments:
    """The sizes of a call's tensors and the values of its scalars, by their roles."""

    def __init__(self, name: str, recorded: dict[str, Any]) -> None:
        self.name = name
        start = int(name in D_OUT_FIRST) if name in SIGNATURES else FLASHINFER_LEADING
        layout, signature = SIGNATURES.get(name) or ("bshd", flashinfer_roles(name) or "")
        dims, kinds = recorded["Input Dims"][start:], recorded["Input type"][start:]
        if not all(isinstance(n, int) for each in dims[:3] for n in each):
            raise BadInput("its tensors are nested")
        if not all(1 <= n <= MAX_SIZE for each in dims[:3] for n in each):
            raise BadInput("a tensor is empty, or too large")
        if "Concrete Inputs" not in recorded:
            raise BadInput(
                "the profile does not say whether it is causal; use PyTorch 2.1 or later"
            )
        given = list(zip(dims[3:], recorded["Concrete Inputs"][start + 3 :], strict=False))
        roles = self._roles(signature, given)
        self.sizes = {role: size for role, (size, _) in zip(roles, given, strict=False) if size}
        self.values = {role: value for role, (_, value) in zip(roles, given, strict=False) if value}
        self.dtype, self.cache_dtype = dtype_of(kinds[0]), dtype_of(kinds[1])
        if self.number("layout") == 1:
            layout = "bhsd"
        packed = "starts_q" in self.sizes or "page_list" in self.sizes
        if any(len(each) != 4 and not (packed and len(each) == 3) for each in dims[:3]):
            raise BadInput("its tensors do not have four dimensions")
        self.q = dict(zip("shd" if len(dims[0]) == 3 else layout, dims[0], strict=True))
        self.k, self.v = (dict(zip(layout[-len(d) :], d, strict=True)) for d in dims[1:3])

    def _roles(self, signature: str, given: list[tuple[Any, str]]) -> list[str]:
        roles = signature.split()
        if "chunk" in roles and "." in given[roles.index("chunk")][1]:
            roles.remove("chunk")  # in some builds of FA3 the soft cap, a float, comes next
        if roles[-1] != "!":
            return roles
        roles.pop()
        # The profiler leaves out an argument that is a function, such as FA4's `score_mod`.
        if hides_window(self.name) and len(given) != len(roles):
            raise BadInput("it has a score_mod or a mask_mod, or is of another version of FA4")
        extra = any(size or value == "True" for size, value in given[len(roles) :])
        if extra or given[roles.index("causal")][1] not in ("True", "False"):
            raise ValueError("the arguments have moved")
        return roles

    def on(self, role: str) -> bool:
        return bool(self.values.get(role) == "True")

    def number(self, role: str, default: float = 0) -> float:
        return float(self.values.get(role, default))


def _describe(call: _Arguments, backward: bool) -> Call:
    work = _lengths(call)
    left, right = int(call.number("left", -1)), int(call.number("right", -1))
    if call.number("window") > 0:
        left = int(call.number("window")) - 1
    causal = call.on("causal") or call.on("corner") or call.number("mask_mode") == 1 or right == 0
    # One query at the end of its keys sees the same with a causal mask as without.
    causal = causal or (left >= 0 and work.max_queries == 1)
    wide = (call.dtype, call.cache_dtype) == ("bf16", "fp8")
    dtype = "fp8" if wide else call.dtype
    problems = {
        f"it is {dtype}, not bf16 or fp16": dtype not in DTYPES,
        f"its cache is {call.cache_dtype} and its queries are {dtype}": call.cache_dtype != dtype,
        "its causal mask is aligned top-left": call.on("corner") and call.q["s"] != call.k["s"],
        "it has a sliding window that is not causal": max(left, right) >= 0 and not causal,
        "it has a custom mask": call.number("mask_mode") > 1,
        "its keys are spread over several GPUs": call.number("ranks") > 1,
    }
    sizes = work.kv_heads, work.head_dim, work.head_dim_v
    takes_qv = sizes == (1, ROTARY_CHANNELS, LATENT_CHANNELS) and work.page_size and not backward
    latent = bool(takes_qv and call.sizes.pop("latent", None))
    problems |= {f"it has {what}": True for role, what in _TENSORS.items() if role in call.sizes}
    problems |= {f"it has {what}": True for role, what in _NUMBERS.items() if call.number(role) > 0}
    problems |= {f"it has {what}": True for mark, what in _VARIANTS.items() if mark in call.name}
    features: dict[str, Any] = {name: name in call.sizes or call.on(name) for name in FLAGS}
    features |= {
        "causal": causal,
        "window": left + 1 if causal and left >= 0 else 0,
        "softcap": call.number("cap"),
        "dtype": dtype if dtype in DTYPES else "bf16",
        "wide_queries": wide,
        "latent": latent,
        "lse": "d_lse" in call.sizes if backward else call.on("lse") or call.name in _KEEP_LSE,
        "backward": backward,
        "deterministic": backward and call.on("deterministic"),
    }
    features |= LATENT_SIZES if latent else {}
    work = replace(work, **features)
    if problem := next((text for text, holds in problems.items() if holds), None):
        return Foreign.like(work, problem, dtype)
    return work


def _lengths(call: _Arguments) -> Shape | Batch:
    q, k, sizes = call.q, call.k, call.sizes
    heads: dict[str, Any] = {"heads": q["h"], "kv_heads": k["h"], "head_dim": q["d"]}
    heads["head_dim_v"] = call.v["d"]
    same_keys = int(call.number("same_k"))
    if not (same_keys or sizes.keys() & {"starts_q", "starts_k", "used_k", "pages"}):
        return Shape(q["b"], q["s"], k["s"], **heads)

    page_size = k["s"] if sizes.keys() & {"pages", "page_list"} else 0
    count = sizes["starts_q"][0] - 1 if "starts_q" in sizes else q.get("b", q["s"])
    total_queries = q["s"] * q.get("b", 1)
    total_keys = None
    if same_keys:
        total_keys = count * same_keys
    elif "page_list" in sizes:  # a request's last page is half full, on average
        total_keys = sizes["page_list"][0] * page_size - count * ((page_size - 1) // 2)
    elif "b" not in k and "used_k" not in sizes:
        total_keys = k["s"]
    if "pages" in sizes:
        room = sizes["pages"][1] * page_size
    else:
        room = -(-total_keys // count) if total_keys else k["s"]
    max_queries = int(call.number("max_q")) or -(-total_queries // count)
    if total_keys == total_queries:  # each request then has as many keys as queries, as a rule
        room = max(room, max_queries)
    max_keys = max(1, same_keys or int(call.number("max_k")) or room)
    if max(max_queries, max_keys) > MAX_SIZE or max_queries < 1:
        raise BadInput("a length is negative, or too large")
    requests = estimates.from_maxima(count, total_queries, max_queries, max_keys, total_keys)
    return Batch(requests, **heads, page_size=page_size)
