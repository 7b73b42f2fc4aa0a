"""Checks a call over a latent cache, and says what it computes.

Such a call has a `qv`. Its first 512 channels and those of `v` are the latent ones. The rotary
channels are the last of `q` and `k`, which may hold them alone or after the others.
"""

from dataclasses import replace

from fa4opt.core.errors import BadInput
from fa4opt.runtime.call import Call, features_of, mask_of, variant_of
from fa4opt.runtime.checks import Checker
from fa4opt.workloads.features import LATENT_CHANNELS, LATENT_SIZES, ROTARY_CHANNELS, Features
from fa4opt.workloads.quantizing import E4M3

_LISTS = (("chosen_keys", "chosen_counts"), ("extra_keys", "extra_counts"))
_NEEDS = (
    *((counts, keys) for keys, counts in _LISTS),
    *(("extra_k", "extra_keys"), ("extra_keys", "extra_k"), ("extra_k", "chosen_keys")),
)


def latent_features(call: Call) -> Features:
    LatentChecker(call).check()
    q, k, chosen = call.q, call.k, call.chosen_keys
    head_dim = q.shape[-1] + (LATENT_CHANNELS if q.shape[-1] == ROTARY_CHANNELS else 0)
    features = replace(
        features_of(call),
        **LATENT_SIZES | {"head_dim": head_dim},  # type: ignore[arg-type]
        causal=mask_of(call)[0] or chosen is not None,  # it has chosen among the keys that it sees
        page_size=max(1, k.shape[1]),
        latent=True,
        top_k=0 if chosen is None else max(1, chosen.shape[-1]),
        row_scales=k.dtype == E4M3 and k.shape[-1] > q.shape[-1],
        extra_keys=0 if call.extra_keys is None else call.extra_keys.shape[-1],
    )
    if k.shape[-1] not in (q.shape[-1], features.key_width):
        raise BadInput(
            f"a key with scales has {features.key_width} bytes at head size {head_dim}, "
            f"not {k.shape[-1]}"
        )
    return features


class LatentChecker(Checker):
    def _check_combination(self) -> None:
        super()._check_combination()
        for field in ("left_padding", "key_starts", "v_descale", "alibi_slopes"):
            if field in self.given:
                raise BadInput(
                    f"fa4opt.flash does not support `{self._name(field)}` over a latent cache"
                )
        if variant_of(self.call).name:
            raise BadInput("a latent cache takes no `attention_chunk` and no `window_size`")
        for one, other in _NEEDS:
            if one in self.given and other not in self.given:
                raise BadInput(f"`{self._name(one)}` needs `{self._name(other)}`")

    def _check_dtypes(self) -> None:
        super()._check_dtypes()
        for field, like in (("qv", "q"), ("extra_k", "k")):
            if field in self.given and self.given[field].dtype != self.given[like].dtype:
                raise self._unlike((like, field), "have one type", "dtype")

    def _check_keys(self, requests: int) -> None:
        given, q, k = self.given, self.given["q"], self.given["k"]
        rows = dict(zip([*self._rows("query_starts"), "heads"], q.shape[:-1], strict=True))
        apart = self.options.caller != "mla"
        if q.shape[-1] not in ([ROTARY_CHANNELS] if apart else [576, LATENT_CHANNELS]):
            sizes = f"{ROTARY_CHANNELS} beside `qv`" if apart else "576 or 512"
            raise BadInput(f"a latent cache takes a head size of {sizes}, not {q.shape[-1]}")
        self._expect("qv", **rows, head_size=LATENT_CHANNELS if apart else None)
        scaled = k.dtype == E4M3 and q.dtype != E4M3 and k.ndim and k.shape[-1] > q.shape[-1]
        width = k.shape[-1] if scaled else q.shape[-1]
        self._expect("k", pages=None, page_size=None, kv_heads=1, head_size=width)
        self._expect("v", pages=len(k), page_size=k.shape[1], kv_heads=1, head_size=LATENT_CHANNELS)
        if "extra_k" in given:
            self._expect("extra_k", pages=None, page_size=None, kv_heads=1, head_size=width)
        if "out" in given:
            self._expect("out", **rows, head_size=LATENT_CHANNELS)
        if len(k) < requests and not given.keys() & {"page_table", "cache_rows", "chosen_keys"}:
            raise BadInput(f"{self._name('k')} has {len(k)} rows for {requests} requests")

    def _check_indices(self, requests: int) -> None:
        super()._check_indices(requests)
        rows = dict(zip(self._rows("query_starts"), self.given["q"].shape[:-2], strict=True))
        for keys, counts in _LISTS:
            if keys in self.given:
                self._expect(keys, **rows, topk=None)
            if counts in self.given:
                self._expect(counts, requests=requests)

    def _require_broadcast(self, field: str, *size: int) -> None:
        if (count := self.given[field].numel()) != 1:
            raise BadInput(f"over a latent cache, {self._name(field)} is one number, not {count}")
