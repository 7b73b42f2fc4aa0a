"""Between our knobs and upstream's config on Hopper."""

from typing import Any

from fa4opt.core.cards import SM90
from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config
from fa4opt.spec import Labels

from ..lib.hardware import ceil_div
from . import package
from .knobs import HOPPER_KNOBS, HOPPER_REMEDIES
from .plan import supports

KNOBS, REMEDIES, CAVEAT = HOPPER_KNOBS, HOPPER_REMEDIES, ""
HEAD_DIMS = range(8, 257, 8)
HEAD_DIMS_TEXT = "multiples of 8 up to 256"
KV_STAGES = 2
OTHER_REGISTERS = 16  # for addresses and softmax state
SUPPORTS = supports("page_size", "batch_invariant")

LABELS = Labels(
    symbol="FlashAttentionForwardSm90",
    roles=("producer", "consumer"),
    mbarriers={0: "wait Q", 8: "wait Q slot", 16: "wait K", 32: "wait K slot"}
    | {48: "wait V", 64: "wait V slot"},
    named_barrier="wait turn",
    products={"PV": "tnspB", "QK": ""},
    helpers=("utils.py", "copy_utils.py", "sm90_utils.py", "pipeline.py"),
)


def knobs_of(forward: Any) -> Config:
    return {
        "overlap": forward.intra_wg_overlap,
        "tile_n": forward.tile_n,
        "tile_m": forward.tile_m,
        "p_in_registers": forward.mma_pv_is_rs,
        "producer_registers": forward.registers.producer,
    }


def resolve(base: Any, problem: Any, config: dict[str, Any]) -> Any:
    """Upstream's own choice, `base`, with our knobs applied."""
    policy = package.policy()
    forward = policy.derive_fwd_config(
        base,
        problem,
        tile_m=config["tile_m"],
        tile_n=config["tile_n"],
        intra_wg_overlap=config["overlap"],
        mma_pv_is_rs=config["p_in_registers"],
    )
    if (producer := config["producer_registers"]) != forward.registers.producer:
        split = policy.Sm90Registers(_consumer_registers(forward, producer), producer)
        forward = policy.derive_fwd_config(forward, problem, registers=split)
    _require_room(forward, problem)
    return forward


def threads(forward: Any) -> int:
    return 128 * (1 + forward.tile_m // 64)


def shared_bytes(forward: Any, problem: Any) -> int:
    """A KiB for the barriers; then Q, the slots of K and V, and P."""
    q = forward.tile_m * problem.head_dim_padded
    slot = forward.tile_n * (problem.head_dim_padded + problem.head_dim_v_padded)
    p = 0 if forward.mma_pv_is_rs else forward.tile_m * forward.tile_n
    return 1024 + 2 * (q + KV_STAGES * slot + p)


def labels(forward: Any) -> Labels:
    return LABELS


def _consumer_registers(forward: Any, producer: int) -> int:
    """An equal share of what the CTA was launched with. To ask for more would hang."""
    consumers = forward.tile_m // 64
    at_launch = 65536 // threads(forward) // 8 * 8
    return min(256, (at_launch * (1 + consumers) - producer) // consumers // 8 * 8)


def _require_room(forward: Any, problem: Any) -> None:
    if (
        problem.page_size not in (None, forward.tile_n)
        and (problem.head_dim | problem.head_dim_v) % 16
    ):
        raise BadInput("with pages, the upstream kernel takes head sizes that are multiples of 16")
    tiles = f"tile_m={forward.tile_m} and tile_n={forward.tile_n} at head size {problem.head_dim}"
    if (needed := shared_bytes(forward, problem)) > SM90.shared_bytes:
        raise BadInput(
            f"{tiles} need {ceil_div(needed, 1024)} KiB of shared memory; sm_90a has "
            f"{SM90.shared_bytes // 1024}. Lower one of them"
            + ("." if forward.mma_pv_is_rs else ", or try p_in_registers=on.")
        )
    p = forward.tile_n // 4 if forward.intra_wg_overlap and forward.mma_pv_is_rs else 0
    fragments = (problem.head_dim_v_padded + forward.tile_n) // 2 + p
    if fragments + OTHER_REGISTERS > forward.registers.mma:
        raise BadInput(
            f"{tiles} need {fragments} registers for fragments and {OTHER_REGISTERS} for the rest; "
            f"a consumer has {forward.registers.mma} with producer_registers="
            f"{forward.registers.producer}. Lower one of the three."
        )
