"""Between our knobs and upstream's config on Blackwell."""

from dataclasses import replace
from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config
from fa4opt.spec import PLAIN_DENSE, Labels

from . import package
from .knobs import BLACKWELL_KNOBS, BLACKWELL_REMEDIES, OWN_THRESHOLD

KNOBS, REMEDIES = BLACKWELL_KNOBS, BLACKWELL_REMEDIES
CAVEAT = "Blackwell support is not yet run on hardware."
SUPPORTS = (PLAIN_DENSE,)
HEAD_DIMS = (*range(8, 129, 8), 256)
HEAD_DIMS_TEXT = "multiples of 8 up to 128, and 256"
REGISTER_BUDGET, LAUNCH_REGISTERS, FEWEST_REGISTERS = 512, 128, 24

# Upstream takes a row of 128 scores in four fragments. From a given fragment up to the last but
# one, it emulates the last 4 of every `period` columns. Ratio -> (period, first fragment).
EMULATION = {0.0: (0, 0), 0.0625: (32, 1), 0.125: (16, 1), 0.1875: (10, 1), 0.25: (8, 1)}
EMULATION |= {0.5: (4, 1)}

LABELS = Labels(
    symbol="FlashAttentionForwardSm100",
    helpers=("utils.py", "copy_utils.py", "blackwell_helpers.py", "pipeline.py", "entries.py"),
)


def emulated_share(period: int, first_fragment: int) -> float:
    columns = 2 * sum(pair % period >= period - 4 for pair in range(0, 32, 2)) if period else 0
    return columns * (3 - first_fragment) / 128


def knobs_of(forward: Any) -> Config:
    static = "static" if forward.is_static_persistent else "off"
    return {
        "exp_emu_ratio": emulated_share(forward.ex2_emu_freq, forward.ex2_emu_start_frg),
        "rescale_threshold": OWN_THRESHOLD,
        "persistence": "dynamic" if forward.use_clc_scheduler else static,
        "two_cta": forward.use_2cta_instrs,
        "softmax_registers": forward.registers.softmax,
        "correction_registers": forward.registers.correction,
    }


def resolve(base: Any, problem: Any, config: dict[str, Any]) -> Any:
    """Upstream's own choice, `base`, with our knobs applied."""
    policy = package.policy()
    _require_schedule(base, problem, config)
    dynamic = config["persistence"] == "dynamic"
    forward = policy.derive_fwd_config(
        base,
        problem,
        use_2cta_instrs=config["two_cta"],
        use_clc_scheduler=dynamic,
        is_static_persistent=config["persistence"] == "static",
        lpt_global=dynamic and problem.causal and config["tile_order"] == "lpt_global",
    )
    # Where upstream's choice already has a knob's value, its exact form is kept.
    own = knobs_of(forward)
    if config["exp_emu_ratio"] != own["exp_emu_ratio"]:
        period, first = EMULATION[config["exp_emu_ratio"]]
        forward = replace(forward, ex2_emu_freq=period, ex2_emu_start_frg=first)
    split = config["softmax_registers"], config["correction_registers"]
    if split != (own["softmax_registers"], own["correction_registers"]):
        other = _other_registers(forward.q_stage, *split)
        forward = replace(forward, registers=policy.Sm100Registers(*split, other))
    policy.validate_fwd_config(forward, problem)
    return forward


def threads(forward: Any) -> int:
    return 512


def shared_bytes(forward: Any, problem: Any) -> int:
    return package.policy().sm100_fwd_smem_bytes(forward, problem)


def labels(forward: Any) -> Labels:
    """Each pipeline has a row of full barriers and then one of empty ones, 8 bytes to a stage."""
    slots = 2 if forward.use_s_ping_pong else forward.q_stage
    pipelines = (
        (forward.q_stage, "Q", "Q slot"),
        (forward.kv_stage, "KV", "KV slot"),
        (slots, "S", "P"),
        (slots, "rest of P", "rest of P slot"),
        (slots, "O", "O slot"),
        (slots, "stats", "stats slot"),
        (forward.q_stage, "output", "output slot"),
        (int(forward.overlap_sO_sQ), "Q buffer", "Q buffer"),
        (2, "turn", "turn"),
    )
    names = [name for stages, *pair in pipelines for name in pair for _ in range(stages)]
    mbarriers = {8 * index: f"wait {name}" for index, name in enumerate([*names, "peer CTA"])}
    if forward.use_clc_scheduler:  # past the TMEM address and two floats for each row
        start = 8 * (len(mbarriers) + 1) + slots * forward.tile_m * 8
        mbarriers |= {start: "wait tile", start + 8: "wait tile slot"}
    return LABELS.but(mbarriers=mbarriers)


def _require_schedule(base: Any, problem: Any, config: dict[str, Any]) -> None:
    if config["persistence"] == "static" and problem.causal:
        raise BadInput(
            "upstream has no static schedule for causal attention. Try persistence=dynamic."
        )
    if not config["two_cta"]:
        return
    geometry = {"tile_m": base.tile_m, "q_stage": base.q_stage, "num_splits": 1}
    if not package.policy().is_2cta_eligible(problem, **geometry):
        raise BadInput(
            "two_cta=on needs head size 256, or 128 with no causal mask; more queries than one "
            f"CTA takes ({base.tile_m * base.q_stage}); and, with pack_gqa=on, a group of heads "
            f"that divides {base.tile_m}. Try two_cta=off."
        )
    if problem.causal and (config["persistence"], config["tile_order"]) == (
        "dynamic",
        "lpt_global",
    ):
        raise BadInput(
            "with two_cta=on, persistence=dynamic goes head by head, so it cannot have "
            "tile_order=lpt_global. Try tile_order=lpt."
        )


def _other_registers(softmax_groups: int, softmax: int, correction: int) -> int:
    """What is left for each of the CTA's other warpgroups, of four in all."""
    taken = softmax_groups * softmax + correction
    other = (REGISTER_BUDGET - taken) // (3 - softmax_groups) // 8 * 8
    if other < FEWEST_REGISTERS:
        raise BadInput(
            f"{softmax_groups} x softmax_registers={softmax} and correction_registers={correction} "
            f"take {taken} of {REGISTER_BUDGET} registers, and the other roles need "
            f"{FEWEST_REGISTERS}. Lower one of them."
        )
    return min(other, LAUNCH_REGISTERS)
