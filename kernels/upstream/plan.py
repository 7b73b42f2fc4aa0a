"""A workload's features in upstream's terms, and all else that a variant's code depends on."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from fa4opt.core.cards import ARCHS
from fa4opt.core.dtypes import DTYPES
from fa4opt.knobs import Value
from fa4opt.spec import DENSE_FIELDS, MAIN, Support
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.features import COMMON_FEATURES

from . import package
from .knobs import OWN_L2_GROUP_MB, OWN_THRESHOLD

TENSOR_MAP_WORDS = 16  # of 64 bits; with packed keys, each CTA writes descriptors of its own


def supports(*features: str, **values: tuple[Value, ...]) -> tuple[Support, ...]:
    """On Hopper: what both passes take, and these features too."""
    taken = (*DENSE_FIELDS, *COMMON_FEATURES, *features)
    dense = Support(family="dense", fields=taken, values={"dtype": ("bf16", "fp16"), **values})
    return dense, dense.but(family="ragged", fields=("requests", *taken))


@dataclass(frozen=True)
class Plan:
    config: Any  # upstream's FwdConfig or BwdConfig
    backward: bool
    dtype: str
    head_dim: int
    head_dim_v: int
    group: int  # query heads to a KV head
    causal: bool  # upstream calls a mask with a window local, and not causal
    local: bool
    softcap: float
    sinks: bool
    lse: bool  # in the backward pass, whether LSE has a gradient
    deterministic: bool
    ragged: bool
    paged: bool
    whole_pages: bool  # a page is exactly one block of keys, which TMA can load
    # The forward's knobs that edit upstream's source.
    tile_order: str = "linear"
    l2_group_mb: int = OWN_L2_GROUP_MB
    rescale_threshold: int = OWN_THRESHOLD

    @classmethod
    def of(cls, work: Attention, config: Any, knobs: dict[str, Any]) -> Self:
        own: dict[str, Any] = {
            "config": config,
            "head_dim_v": int(work.head_dim_v),
            "group": work.group,
            "ragged": work.ragged,
            "causal": work.causal and not work.window,
            "local": bool(work.window),
            "softcap": float(work.softcap),
            "deterministic": work.backward and work.deterministic,
            "paged": bool(work.page_size),
            "whole_pages": work.page_size == config.tile_n,
        }
        given = work.feature_values() | knobs | own
        return cls(
            **{field.name: given[field.name] for field in fields(cls) if field.name in given}
        )

    @property
    def blackwell(self) -> bool:
        return self.config.device_capacity == 10

    def for_backward_stage(self, name: str) -> Self:
        """With the fields that this stage's code does not depend on at some fixed value."""
        if name == MAIN:
            return replace(self, sinks=False, lse=False)
        return replace(self, group=1, softcap=0.0, causal=False, local=False, deterministic=False)

    def keywords(self, window: int) -> list[str]:
        """Of the call to upstream's forward function."""
        used = {
            "cu_seqlens_q=query_starts": self.ragged,
            "cu_seqlens_k=key_starts": self.ragged and not self.paged,
            "seqused_k=key_lengths": self.ragged,
            "page_table=page_table": self.paged,
            "causal=True": self.causal,
            f"window_size=({window - 1}, 0)": self.local,
            "learnable_sink=sinks": self.sinks,
            f"softcap={self.softcap}": self.softcap,
            "return_lse=True": self.lse,
        }
        return [keyword for keyword in used if used[keyword]]

    def parameters(self) -> dict[str, Value]:
        flat = asdict(self)
        config = flat.pop("config")
        flat |= {f"registers.{role}": count for role, count in config.pop("registers").items()}
        flat |= {f"config.{name}": value for name, value in config.items()}
        flat["config"] = type(self.config).__name__
        flat["registers"] = type(self.config.registers).__name__
        return flat | {package.DISTRIBUTION: package.installed()[0]}

    @classmethod
    def from_parameters(cls, flat: dict[str, Any]) -> Self:
        def made(part: str, **more: Any) -> Any:
            given = {k.partition(".")[2]: v for k, v in flat.items() if k.startswith(f"{part}.")}
            return getattr(package.policy(), flat[part])(**given, **more)

        config = made("config", registers=made("registers"))
        return cls(config, *(flat[field.name] for field in fields(cls)[1:]))


def problem(work: Attention, arch: str, pack_gqa: bool | None = None) -> Any:
    """The workload as upstream's policy sees it: one launch of the standard kernel, with no split.

    On Hopper, its choice for the backward pass does not depend on lengths.
    """
    shared = {
        "device_arch": ARCHS[arch].capability,
        "dtype": f"torch.{DTYPES[work.dtype].torch}",
        "head_dim": work.head_dim,
        "head_dim_v": int(work.head_dim_v),
        "num_heads": work.heads,
        "num_heads_kv": work.kv_heads,
        "causal": work.causal and not work.window,
        "local": bool(work.window),
        "has_learnable_sink": work.sinks,
    }
    if work.backward:
        own = {"has_cu_seqlens": work.ragged, "has_softcap": bool(work.softcap)}
        return package.policy().BwdHeuristicInputs(
            **shared, **own, deterministic=work.deterministic
        )
    return package.policy().FwdHeuristicInputs(
        **shared,
        num_sms=ARCHS[arch].sms,
        batch_size=work.request_count,
        total_q=work.total_queries,
        total_k=work.total_keys,
        max_seqlen_q=work.max_queries,
        max_seqlen_k=work.max_keys,
        window_size_left=work.window - 1 if work.window else None,
        window_size_right=0 if work.window else None,
        has_cu_seqlens_q=work.ragged,
        has_cu_seqlens_k=work.ragged and not work.page_size,
        has_seqused_k=work.ragged,
        page_size=work.page_size or None,
        has_score_mod=bool(work.softcap),
        has_lse=work.lse,
        pack_gqa=pack_gqa,
        requested_num_splits=1,
        requested_use_swapab=False,
    )
