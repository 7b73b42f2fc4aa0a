"""What the arguments of FlashMLA's operators, and of ours over a latent cache, say in a profile."""

from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.workloads import estimates
from fa4opt.workloads.cells import dtype_named
from fa4opt.workloads.features import (
    FLAGS,
    LATENT_CHANNELS,
    LATENT_SIZES,
    MAX_SIZE,
    ROTARY_CHANNELS,
)
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.signatures import LATENT_SIGNATURES

CHOSEN_SHARE = 4  # a request is taken to have this many times the keys that its queries choose


def describe_latent(name: str, arguments: dict[str, Any]) -> Batch:
    (q, cache, *dims), kinds = arguments["Input Dims"], arguments["Input type"]
    roles = LATENT_SIGNATURES[name].split()
    sizes = {role: size for role, size in zip(roles, dims, strict=False) if size}
    values = dict(zip(roles, arguments["Concrete Inputs"][2:], strict=False))
    if not all(isinstance(n, int) and 1 <= n <= MAX_SIZE for n in (*q, *cache)):
        raise BadInput("a tensor is empty, or too large")
    page_size, heads = cache[1] if len(cache) == 4 else 1, q[-2]
    rows = q[0] * (q[1] if len(q) == 4 else 1)
    longest = min(rows, int(values.get("max_q") or 0) or (q[1] if len(q) == 4 else rows))
    count = sizes["starts"][0] - 1 if "starts" in sizes else -(-rows // longest)
    top_k = sizes["chosen"][-1] if "chosen" in sizes else 0
    if top_k:
        keys = CHOSEN_SHARE * top_k + longest
    else:
        keys = page_size * (sizes["table"][1] if "table" in sizes else 1)
    dtype = dtype_named(str(kinds[0])) or str(kinds[0])
    stored = "fp8" if kinds[1] in ("unsigned char", "signed char") else dtype_named(str(kinds[1]))
    if stored != dtype and (dtype, stored) != ("bf16", "fp8"):
        raise BadInput(f"its cache is {stored} and its queries are {dtype}")
    head_dim = q[-1] + (LATENT_CHANNELS if q[-1] == ROTARY_CHANNELS else 0)
    given: dict[str, Any] = LATENT_SIZES | {"kv_heads": cache[-2], "head_dim": head_dim}
    given |= {role: role in sizes or values.get(role) == "True" for role in roles if role in FLAGS}
    return Batch(
        estimates.from_maxima(count, rows, longest, min(keys, MAX_SIZE), None),
        **given,
        heads=heads,
        dtype=str(stored),
        wide_queries=stored != dtype,
        causal=bool(top_k) or values.get("causal") == "True",
        page_size=page_size,
        latent=True,
        top_k=top_k,
        row_scales=cache[-1] > q[-1],
        extra_keys=sizes["extra"][-1] if "extra" in sizes else 0,
    )
