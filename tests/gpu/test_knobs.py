"""Every value of every knob passes the whole gate, or is refused by a constraint."""

import pytest

from fa4opt.core.errors import BadInput
from fa4opt.kernel import Kernel
from fa4opt.knobs import spell_config
from fa4opt.workloads import parse_workload
from tests.conftest import FAST

pytestmark = pytest.mark.gpu

KERNEL = Kernel.named("hopper")
KNOBS = {knob.name: knob for knob in KERNEL.info.knobs}
MASKED = "b2s1024-causal-lse"
LAZY = {"lazy_max": True}
CHAINED_STRIPS = {"chain_tiles": True, "strips": True}
TOGETHER = CHAINED_STRIPS | LAZY | {"adaptive_max": True, "half_diagonal": True}
TOGETHER |= {"keep_addresses": True, "late_turn": True, "cluster": 2, "tile_order": "lpt"}

CASES = [
    *((MASKED, {name: value}) for name, knob in KNOBS.items() for value in knob.allowed),
    *(
        (MASKED, {"persistence": persistence, "tile_order": order})
        for persistence in ("off", "static")
        for order in KNOBS["tile_order"].values
    ),
    *(
        (shape, {"exp_emu_ratio": ratio, "exp_emu_degree": degree})
        for shape in ("b2s1024", "b2s1024-causal-fp16-lse")
        for ratio in (0.0625, 0.5)
        for degree in KNOBS["exp_emu_degree"].values
    ),
    *(
        (f"b2s1024d{size}-{dtype}{mask}-lse", {"rescale_threshold": 12, "tile_n": 64})
        for size in (64, 128, 256)
        for dtype in ("bf16", "fp16")
        for mask in ("", "-causal")
    ),
    *((MASKED, LAZY | {"early_exps": count}) for count in KNOBS["early_exps"].values),
    (MASKED, LAZY | {"rescale_threshold": 6, "half_diagonal": True, "q_in_registers": True}),
    (MASKED, LAZY | {"exp_emu_ratio": 0.25}),
    (MASKED, LAZY | {"early_exps": 40, "half_diagonal": True, "tile_n": 80}),
    ("b2s1024-causal-fp16-lse", LAZY | {"rescale_threshold": 12, "early_exps": 32}),
    *(
        (f"b2s1024-causal-{dtype}-lse", LAZY | {"adaptive_max": True, "early_exps": 32})
        for dtype in ("bf16", "fp16")
    ),
    *(("b2s1024-lse", {"cluster": 2, "persistence": each}) for each in KNOBS["persistence"].values),
    ("b2s1024d64-fp16", LAZY | {"cluster": 2, "tile_m": 192, "kv_stages": 3}),
    ("b2s1024d256", {"cluster": 2, "tile_n": 80, "kv_stages": 1}),
    ("b2s1024-causal-fp16-lse", TOGETHER | {"early_exps": 32}),
    ("b2s1024d64-causal-fp16-lse", TOGETHER | {"early_exps": 8, "tile_m": 192}),
    (MASKED, CHAINED_STRIPS | {"q_in_registers": True, "kv_stages": 1, "store_columns": 0}),
    ("b2s1024d64", CHAINED_STRIPS | {"cluster": 2, "tile_m": 192, "tile_n": 64, "kv_stages": 4}),
    ("b2s1024d256-causal", {"strips": True, "cluster": 2, "tile_n": 64, "persistence": "off"}),
    (MASKED, {"tile_m": 192, "overlap": False}),
    (MASKED, {"tile_n": 192, "kv_stages": 1}),
    (MASKED, {"tile_n": 64, "kv_stages": 3}),
    (MASKED, {"tile_n": 64, "kv_stages": 4}),
    ("b2s1024d64-causal", {"tile_m": 192}),
    ("b2s1024d256", {"tile_n": 64, "kv_stages": 1, "store_columns": 256}),
]
CASES = {
    f"{shape} {spell_config(change)}": (parse_workload(shape), KERNEL.info.plain | FAST | change)
    for shape, change in CASES
}


@pytest.fixture(scope="module", autouse=True)
def building(runner):
    for workload, config in CASES.values():
        if KERNEL.allows(workload, config):
            runner.builder.submit(KERNEL, workload, config)


@pytest.mark.parametrize("name", CASES)
def test_a_value_passes_the_gate_or_is_refused(runner, name):
    workload, config = CASES[name]
    if KERNEL.allows(workload, config):
        report = runner.gate(workload, config, thorough=True, companions=False)
        assert report.failure is None
        assert report.cases > 50
    else:
        with pytest.raises(BadInput, match=r"Try \w+=|Lower more"):
            KERNEL.check(workload, config)
