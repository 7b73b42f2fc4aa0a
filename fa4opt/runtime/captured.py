"""What a variant's kernel gets of a call, after its usual arguments."""

from collections.abc import Callable

from fa4opt.core.errors import BadInput
from fa4opt.runtime.call import Call, Tensor, variant_of
from fa4opt.runtime.tensors import as_floats, contiguous_copy
from fa4opt.variants.program import Captured


def captured_reader(first: Call, **numbering: int) -> Callable[[Call], tuple[Captured, ...]]:
    """For all calls with the options of this one. With no variant, they give nothing."""
    name, numbers = variant_of(first)
    if not name:
        return lambda _: ()

    def read(call: Call) -> tuple[Captured, ...]:
        tensors = [_readable(each, call.q) for each in call.captured]
        if call.alibi_slopes is not None:
            tensors.append(as_floats(call.alibi_slopes))
        return (Captured(numbers, tuple(tensors), **numbering),)

    return read


def _readable(tensor: Tensor, q: Tensor) -> Tensor:
    if tensor.device != q.device:
        raise BadInput(f"a captured tensor is on {tensor.device}, and q is on {q.device}")
    if max(tensor.shape, default=0) >= 2**31:
        raise BadInput(f"a captured tensor's axes must be under 2^31, unlike {tuple(tensor.shape)}")
    in_a_row = not tensor.ndim or tensor.stride(-1) == 1 or tensor.shape[-1] == 1
    return tensor if in_a_row else contiguous_copy(tensor)
