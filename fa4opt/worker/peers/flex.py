"""PyTorch's FlexAttention, compiled, on each of its back ends."""

from functools import partial
from typing import Any

import torch

from fa4opt.variants import files
from fa4opt.variants.store import program_named
from fa4opt.worker.peers import masks
from fa4opt.worker.peers.modes import Call, Mode
from fa4opt.workloads.attention import Attention

RECOMPILES = 256  # each variant, shape and back end is one


def modes(workload: Attention) -> list[Mode]:
    masks.require_plain("FlexAttention", workload)
    build = f"PyTorch {torch.__version__}"
    ways: dict[str, dict[str, Any]] = {name: {"BACKEND": name} for name in ("TRITON", "FLASH")}
    if "read" in program_named(workload.variant).score.inputs:  # its loads take shared memory
        ways["TRITON, 2 stages"] = ways["TRITON"] | {"num_stages": 2}
    return [Mode(build, name, partial(_prepare, workload, each)) for name, each in ways.items()]


def _prepare(workload: Attention, options: dict[str, Any], problem: Any) -> Call:
    from torch._functorch import config
    from torch.nn.attention.flex_attention import flex_attention

    given, device = problem.given, problem.given.q.device
    score_mod, mask_mod = files.functions_on(workload.variant, device)
    mask = masks.mask_of(workload, device)
    torch._dynamo.config.recompile_limit, config.donated_buffer = RECOMPILES, False
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    attend: Any = partial(
        compiled,
        score_mod=score_mod,
        block_mask=mask and masks.block_mask(workload, mask, mask_mod),
        enable_gqa=workload.group > 1,
        kernel_options=options,
    )
    if not workload.backward:
        return lambda *inputs: attend(*_turned(*inputs)).transpose(1, 2)
    out = attend(*(each.detach().requires_grad_() for each in _turned(*given[:3])))

    @torch.no_grad()
    def backward(*_: Any) -> Any:
        """Autograd's engine would run this on the forward pass's stream, outside a capture."""
        gradients = out.grad_fn.apply(*_turned(given.d_out))
        return _turned(*(each for each in gradients if each is not None))

    return backward


def _turned(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(each.transpose(1, 2) for each in tensors)
