"""Compiles each of upstream's launches behind a signature for any batch, lengths and SM count.

An entry's `arguments` stand for those of its call. What a variant has no use for is None.
"""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64
from cutlass.cute import Tensor
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from fa4opt.core.dtypes import DTYPES

from . import package, sm90
from .edits import edited_files
from .plan import TENSOR_MAP_WORDS, Plan


def compile_entry(name: str, plan: Plan, kernel: Path, options: str) -> Any:
    """`name` is "forward", or a stage of the backward pass. `kernel` is the folder of its spec."""
    forward = FeatureEntry if plan.ragged or plan.local else Entry
    with package.importable(edited_files(plan), kernel):
        whole = {"forward": forward, "prepare": Prepare, "main": Main}.get(name)
        entry: Any = whole(plan) if whole else Round(plan, of_queries=name == "round_dq")
        stream = make_fake_stream(use_tvm_ffi_env_stream=True)
        return cute.compile(entry, *entry.arguments, stream, options=options)


class Entry:
    """The forward pass of a dense shape with no window."""

    def __init__(self, plan: Plan) -> None:
        self.kernel, self.blackwell = _forward_kernel(plan), plan.blackwell
        self.arguments = _forward_arguments(plan)[:7]

    @cute.jit
    def __call__(
        self,
        mQ: Tensor,
        mK: Tensor,
        mV: Tensor,
        mO: Tensor,
        mLSE: Tensor | None,
        scale: Float32,
        sms: Int32,
        stream: CUstream,
    ) -> None:
        self.launch((mQ, mK, mV, mO, mLSE, scale), sms, stream)

    def launch(self, arguments: tuple[Any, ...], sms: Int32, stream: CUstream) -> None:
        # Upstream asks the driver for the SM count while it compiles. Here that is an argument.
        card = SimpleNamespace(get_device_multiprocessor_count=lambda: sms)
        longest = {"max_seqlen_q": Int32(arguments[0].shape[1])} if self.blackwell else {}
        with patch.object(cutlass.utils, "HardwareInfo", lambda: card):
            self.kernel(*arguments, stream=stream, **longest)


class FeatureEntry:
    """The forward pass on Hopper of a ragged batch, or of a dense shape with a window."""

    def __init__(self, plan: Plan) -> None:
        self.kernel, self.local = _forward_kernel(plan), plan.local
        self.arguments = _forward_arguments(plan)

    @cute.jit
    def __call__(
        self,
        mQ: Tensor,
        mK: Tensor,
        mV: Tensor,
        mO: Tensor,
        mLSE: Tensor | None,
        scale: Float32,
        window_left: Int32,
        mQueryStarts: Tensor | None,
        mKeyStarts: Tensor | None,
        mKeyLengths: Tensor | None,
        mPageTable: Tensor | None,
        mSinks: Tensor | None,
        mTensorMaps: Tensor | None,
        stream: CUstream,
    ) -> None:
        tensors = mQ, mK, mV, mO, mLSE
        self.kernel(
            *tensors,
            scale,
            mCuSeqlensQ=mQueryStarts,
            mCuSeqlensK=mKeyStarts,
            mSeqUsedK=mKeyLengths,
            mPageTable=mPageTable,
            learnable_sink=mSinks,
            tensormap_workspace=mTensorMaps,
            stream=stream,
            **_window(self.local, window_left),
        )


def _forward_kernel(plan: Plan) -> Any:
    config, sizes = plan.config, (plan.head_dim, plan.head_dim_v, plan.group)
    if plan.blackwell:
        kernel = _upstream("flash_fwd_sm100").FlashAttentionForwardSm100
        return kernel(*sizes, is_causal=plan.causal, config=config)
    same = ("pack_gqa", "tile_m", "tile_n", "intra_wg_overlap", "mma_pv_is_rs", "registers")
    return _upstream("flash_fwd_sm90").FlashAttentionForwardSm90(
        _element(plan),
        *sizes,
        is_causal=plan.causal,
        is_local=plan.local,
        score_mod=_upstream("utils").create_softcap_scoremod(plan.softcap)
        if plan.softcap
        else None,
        paged_kv_non_tma=plan.paged and not plan.whole_pages,
        num_stages=sm90.KV_STAGES,
        **{name: getattr(config, name) for name in same},
    )


def _forward_arguments(plan: Plan) -> list[Any]:
    """Those of `FeatureEntry`. Tensors that share a size are checked to agree in each call."""

    def fake(present: bool, element: Any, alignment: int, *shape: Any) -> Tensor | None:
        strides = (*(cute.sym_int64() for _ in shape[1:]), 1)
        return (
            make_fake_tensor(element, shape, strides, assumed_align=alignment) if present else None
        )

    batch, seqlen_q, seqlen_k, kv_heads, head_dim, requests, bounds = (
        cute.sym_int() for _ in range(7)
    )
    # The grouping is compiled in, so a call with heads that cannot have it is refused.
    heads = kv_heads if plan.group == 1 else cute.sym_int(divisibility=plan.group)
    head_dim_v = head_dim if plan.head_dim_v == plan.head_dim else cute.sym_int()
    # A ragged batch has no axis for its requests. Paged keys have one for the pages.
    batches, packed = () if plan.ragged else (batch,), plan.ragged and not plan.paged
    query, key = (*batches, seqlen_q, heads), (*(() if packed else (batch,)), seqlen_k, kv_heads)
    sizes = (query, head_dim), (key, head_dim), (key, head_dim_v), (query, head_dim_v)
    return [
        *(fake(True, _element(plan), 16, *axes, last) for axes, last in sizes),
        fake(plan.lse, Float32, 4, *batches, heads, seqlen_q),
        Float32(1),
        Int32(1),
        fake(plan.ragged, Int32, 4, bounds),
        fake(packed, Int32, 4, bounds),
        fake(plan.ragged, Int32, 4, requests),
        fake(plan.paged, Int32, 4, requests, cute.sym_int()),
        fake(plan.sinks, Float32, 4, heads),
        fake(packed, Int64, 128, cute.sym_int(), TENSOR_MAP_WORDS),
    ]


class Prepare:
    """Works out each row's sum of O * dO and its LSE in log2 units, and clears the sum of dQ."""

    def __init__(self, plan: Plan) -> None:
        self.kernel = _upstream("flash_bwd_preprocess").FlashAttentionBackwardPreprocess(
            *(_element(plan), plan.head_dim, plan.head_dim_v, plan.config.tile_m),
            hdim_multiple_of=plan.config.hdim_multiple_of,
        )
        lse = _floats(plan, 1)
        self.arguments = (
            *(_operand(plan), _operand(plan), _floats(plan), lse, _floats(plan), _floats(plan)),
            _starts(plan),
            _floats(plan, 1) if plan.lse else None,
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
        config, utils = plan.config, _upstream("utils")
        self.local = plan.local
        self.kernel = _upstream("flash_bwd_sm90").FlashAttentionBackwardSm90(
            *(_element(plan), plan.head_dim, plan.head_dim_v, plan.group, plan.causal),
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
            _fake(Int64, 3, TENSOR_MAP_WORDS) if plan.ragged else None,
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
            **_window(self.local, window_left),
        )


_SAME_NAMES = (
    *("tile_m", "tile_n", "SdP_swapAB", "dKV_swapAB", "dQ_swapAB", "AtomLayoutMSdP"),
    *("AtomLayoutNdKV", "AtomLayoutMdQ", "num_threads", "V_in_regs", "dQ_single_wg", "spt"),
    *("hdim_multiple_of", "registers"),
)


class Round:
    """Scales a float32 sum and rounds it to 16 bits. That of dQ also gives the sinks' gradient."""

    def __init__(self, plan: Plan, of_queries: bool) -> None:
        config, module = plan.config, _upstream("flash_bwd_postprocess")
        if of_queries:
            threads = 128 if config.dQ_single_wg else 256
            layout = config.tile_m, threads, config.AtomLayoutMdQ, config.dQ_swapAB
        else:
            layout = config.tile_n, 256, config.AtomLayoutNdKV, config.dKV_swapAB
        self.kernel = module.FlashAttentionBackwardPostprocess(
            *(_element(plan), plan.head_dim, 90, *layout),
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


def _window(local: bool, left: Int32) -> dict[str, Int32]:
    return {"window_size_left": left, "window_size_right": Int32(0)} if local else {}


def _element(plan: Plan) -> Any:
    return getattr(cutlass, DTYPES[plan.dtype].cutlass)


def _upstream(module: str) -> Any:
    return import_module(f"flash_attn.cute.{module}")


def _fake(element: Any, axes: int, multiple: int = 1) -> Tensor:
    """A tensor of any size, whose address and strides are multiples of so many elements."""
    strides = (*(cute.sym_int64(divisibility=multiple) for _ in range(axes - 1)), 1)
    shape = tuple(cute.sym_int() for _ in range(axes))
    return make_fake_tensor(element, shape, strides, assumed_align=multiple * element.width // 8)


def _operand(plan: Plan) -> Tensor:
    return _fake(_element(plan), 3 if plan.ragged else 4, 8)


def _floats(plan: Plan, multiple: int = 4) -> Tensor:
    return _fake(Float32, 2 if plan.ragged else 3, multiple)


def _starts(plan: Plan) -> Tensor | None:
    return _fake(Int32, 1) if plan.ragged else None
