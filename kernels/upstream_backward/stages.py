"""Compiles each of upstream's launches behind a signature that has only what Hopper needs."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64
from cutlass.cute import Tensor
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from ..upstream import package
from ..upstream.forward import ELEMENT_TYPES
from ..upstream.plan import TENSOR_MAP_WORDS
from .plan import Plan


class Prepare:
    """Works out each row's sum of O * dO and its LSE in log2 units, and clears the sum of dQ."""

    def __init__(self, plan: Plan) -> None:
        self.kernel = _upstream("flash_bwd_preprocess").FlashAttentionBackwardPreprocess(
            *(ELEMENT_TYPES[plan.dtype], plan.head_dim, plan.head_dim_v, plan.backward.tile_m),
            hdim_multiple_of=plan.backward.hdim_multiple_of,
        )
        lse = _floats(plan, 1)
        self.arguments = (
            *(_operand(plan), _operand(plan), _floats(plan), lse, _floats(plan), _floats(plan)),
            _starts(plan),
            _floats(plan, 1) if plan.d_lse else None,
        )

    @cute.jit
    def __call__(
        self,
        mO: Tensor,
        mdO: Tensor,
        mDelta: Tensor,
        mLSE: Tensor,
        mLSELog2: Tensor,
        mdQSum: Tensor,
        mStarts: Tensor | None,
        mdLSE: Tensor | None,
        stream: CUstream,
    ) -> None:
        tensors = mO, mdO, mDelta, mLSE, mLSELog2, mdQSum, mStarts, None, mdLSE
        self.kernel(*tensors, None, None, Float32(1), stream=stream)


class Main:
    def __init__(self, plan: Plan) -> None:
        config, utils = plan.backward, _upstream("utils")
        self.local = plan.local
        self.kernel = _upstream("flash_bwd_sm90").FlashAttentionBackwardSm90(
            *(ELEMENT_TYPES[plan.dtype], plan.head_dim, plan.head_dim_v, plan.group, plan.causal),
            is_local=plan.local,
            deterministic=plan.deterministic,
            Q_stage=config.num_stages_Q,
            dO_stage=config.num_stages_dO,
            PdS_stage=config.num_stages_PdS,
            score_mod=utils.create_softcap_scoremod(plan.softcap) if plan.softcap else None,
            score_mod_bwd=utils.create_softcap_scoremod_bwd(plan.softcap) if plan.softcap else None,
            **{name: getattr(config, name) for name in _SAME_NAMES},
        )
        grouped, ordered = plan.group > 1, plan.deterministic
        self.arguments = (
            *(_operand(plan) for _ in range(4)),
            *(_floats(plan) for _ in range(3)),
            *(_floats(plan) if grouped else _operand(plan) for _ in range(2)),
            *(Float32(1), Int32(1), _starts(plan), _starts(plan)),
            *(_fake(Int32, 4) if used else None for used in (ordered, *[ordered and grouped] * 2)),
            _fake(Int64, 3, TENSOR_MAP_WORDS) if plan.packed else None,
        )

    @cute.jit
    def __call__(
        self,
        mQ: Tensor,
        mK: Tensor,
        mV: Tensor,
        mdO: Tensor,
        mLSELog2: Tensor,
        mDelta: Tensor,
        mdQSum: Tensor,
        mdK: Tensor,
        mdV: Tensor,
        scale: Float32,
        window_left: Int32,
        mQueryStarts: Tensor | None,
        mKeyStarts: Tensor | None,
        mdQTurns: Tensor | None,
        mdKTurns: Tensor | None,
        mdVTurns: Tensor | None,
        mTensorMaps: Tensor | None,
        stream: CUstream,
    ) -> None:
        tensors = mQ, mK, mV, mdO, mLSELog2, mDelta, mdQSum, mdK, mdV
        self.kernel(
            *tensors,
            scale,
            mQueryStarts,
            mKeyStarts,
            mdQ_semaphore=mdQTurns,
            mdK_semaphore=mdKTurns,
            mdV_semaphore=mdVTurns,
            tensormap_workspace=mTensorMaps,
            stream=stream,
            **self.window(window_left),
        )

    def window(self, left: Int32) -> dict[str, Int32]:
        return {"window_size_left": left, "window_size_right": Int32(0)} if self.local else {}


_SAME_NAMES = (
    *("tile_m", "tile_n", "SdP_swapAB", "dKV_swapAB", "dQ_swapAB", "AtomLayoutMSdP"),
    *("AtomLayoutNdKV", "AtomLayoutMdQ", "num_threads", "V_in_regs", "dQ_single_wg", "spt"),
    *("hdim_multiple_of", "registers"),
)


class Round:
    """Scales a float32 sum and rounds it to 16 bits. That of dQ also gives the sinks' gradient."""

    def __init__(self, plan: Plan, of_queries: bool) -> None:
        config, module = plan.backward, _upstream("flash_bwd_postprocess")
        if of_queries:
            threads = 128 if config.dQ_single_wg else 256
            layout = config.tile_m, threads, config.AtomLayoutMdQ, config.dQ_swapAB
        else:
            layout = config.tile_n, 256, config.AtomLayoutNdKV, config.dKV_swapAB
        self.kernel = module.FlashAttentionBackwardPostprocess(
            *(ELEMENT_TYPES[plan.dtype], plan.head_dim, 90, *layout),
            hdim_multiple_of=config.hdim_multiple_of,
        )
        self.sink_tensors: Callable[..., Any] = lambda *_: None
        of_sinks: tuple[Any, ...] = (None,) * 4
        if plan.sinks and of_queries:
            self.sink_tensors = module.LearnableSinkBwdTensors
            of_sinks = _floats(plan), _floats(plan, 1), _fake(Float32, 1), _fake(Float32, 1)
        self.arguments = _floats(plan), _operand(plan), Float32(1), _starts(plan), *of_sinks

    @cute.jit
    def __call__(
        self,
        mSum: Tensor,
        mResult: Tensor,
        scale: Float32,
        mStarts: Tensor | None,
        mDelta: Tensor | None,
        mLSE: Tensor | None,
        mSinks: Tensor | None,
        mdSinks: Tensor | None,
        stream: CUstream,
    ) -> None:
        sinks = self.sink_tensors(mDelta, mLSE, mSinks, mdSinks)
        self.kernel(mSum, mResult, scale, mStarts, None, sinks, stream=stream)


def compile_stage(name: str, plan: Plan, borrowed: tuple[str, ...], options: str) -> Any:
    # A patched copy of this kernel has upstream's files beside this one.
    copies = (path for file in borrowed if (path := Path(__file__).with_name(file)).exists())
    with package.importable({path.name: path.read_text() for path in copies}):
        whole = {"prepare": Prepare, "main": Main}.get(name)
        entry: Any = whole(plan) if whole else Round(plan, of_queries=name == "round_dq")
        stream = make_fake_stream(use_tvm_ffi_env_stream=True)
        return cute.compile(entry, *entry.arguments, stream, options=options)


def _upstream(module: str) -> Any:
    return import_module(f"flash_attn.cute.{module}")


def _fake(element: Any, axes: int, multiple: int = 1) -> Tensor:
    """A tensor of any size, whose address and strides are multiples of so many elements."""
    strides = (*(cute.sym_int64(divisibility=multiple) for _ in range(axes - 1)), 1)
    shape = tuple(cute.sym_int() for _ in range(axes))
    return make_fake_tensor(element, shape, strides, assumed_align=multiple * element.width // 8)


def _operand(plan: Plan) -> Tensor:
    return _fake(ELEMENT_TYPES[plan.dtype], 3 if plan.packed else 4, 8)


def _floats(plan: Plan, multiple: int = 4) -> Tensor:
    return _fake(Float32, 2 if plan.packed else 3, multiple)


def _starts(plan: Plan) -> Tensor | None:
    return _fake(Int32, 1) if plan.packed else None
