"""Between our knobs and upstream's `BwdConfig`, and all else that a variant's code depends on."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Value
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.ragged import Batch

from ..upstream import package
from ..upstream.plan import TORCH_DTYPES, ceil_div
from ..upstream.sm90 import HEAD_DIMS, HEAD_DIMS_TEXT
from .knobs import FIELDS


@dataclass(frozen=True)
class Plan:
    backward: Any  # a BwdConfig
    dtype: str
    head_dim: int
    head_dim_v: int
    group: int  # query heads to a KV head
    causal: bool  # upstream calls a mask with a window local, and not causal
    local: bool
    softcap: float
    deterministic: bool
    packed: bool
    sinks: bool
    d_lse: bool

    @classmethod
    def of(cls, work: Attention, config: Config) -> Self:
        policy, stages = package.policy(), config["q_stages"]
        # These are the two splits that upstream makes itself.
        registers = (256, 224, 24) if config["lone_dq"] else (240, 240, 24)
        backward = replace(
            own_choice(work),
            **{field: config[knob] for knob, field in FIELDS.items()},
            num_stages_dO=stages if config["stage_do"] else 1,
            num_stages_PdS=stages if config["stage_ds"] else 1,
            registers=policy.Sm90BwdRegisters(*registers),
        )
        try:
            policy.validate_bwd_config(backward, _problem(work))
        except ValueError as error:
            raise BadInput(f"upstream refuses this config for {work.key}: {error}") from None
        return cls(
            backward=backward,
            dtype=work.dtype,
            head_dim=work.head_dim,
            head_dim_v=int(work.head_dim_v),
            group=work.group,
            causal=work.causal and not work.window,
            local=bool(work.window),
            softcap=float(work.softcap),
            deterministic=work.deterministic,
            packed=isinstance(work, Batch),
            sinks=work.sinks,
            d_lse=work.lse,
        )

    def padded(self, head_dim: int) -> int:
        return round_up(head_dim, self.backward.hdim_multiple_of)

    def parameters(self) -> dict[str, Value]:
        flat = asdict(self)
        backward = flat.pop("backward")
        flat |= {f"registers.{role}": count for role, count in backward.pop("registers").items()}
        flat |= {f"backward.{name}": value for name, value in backward.items()}
        return flat | {package.DISTRIBUTION: package.installed()[0]}

    @classmethod
    def from_parameters(cls, flat: dict[str, Any]) -> Self:
        def part(prefix: str) -> dict[str, Any]:
            return {k.removeprefix(prefix): v for k, v in flat.items() if k.startswith(prefix)}

        registers = package.policy().Sm90BwdRegisters(**part("registers."))
        backward = package.policy().BwdConfig(**part("backward."), registers=registers)
        return cls(backward, *(flat[field.name] for field in fields(cls)[1:]))


def own_choice(work: Attention) -> Any:
    """The `BwdConfig` that `flash_attn_func` would use."""
    for size in {work.head_dim, work.head_dim_v} - {*HEAD_DIMS}:
        raise BadInput(f"upstream's head sizes on sm_90a are {HEAD_DIMS_TEXT}, not {size}")
    try:
        return package.policy().select_bwd_config(_problem(work))
    except ValueError as error:
        raise BadInput(f"upstream refuses {work.key}: {error}") from None


def knobs_of(backward: Any) -> Config:
    staged = {"stage_do": backward.num_stages_dO > 1, "stage_ds": backward.num_stages_PdS > 1}
    return {knob: getattr(backward, field) for knob, field in FIELDS.items()} | staged


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def _problem(work: Attention) -> Any:
    """On Hopper, upstream's choice does not depend on lengths."""
    return package.policy().BwdHeuristicInputs(
        device_arch=90,
        head_dim=work.head_dim,
        head_dim_v=int(work.head_dim_v),
        num_heads=work.heads,
        num_heads_kv=work.kv_heads,
        dtype=TORCH_DTYPES[work.dtype],
        has_cu_seqlens=isinstance(work, Batch),
        causal=work.causal and not work.window,
        local=bool(work.window),
        deterministic=work.deterministic,
        has_softcap=bool(work.softcap),
        has_learnable_sink=work.sinks,
    )
