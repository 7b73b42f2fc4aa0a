// FlashAttention-2 includes this header of PyTorch's for its dropout seed. The example has no
// dropout, so it stands in for it, and builds without PyTorch's CUDA headers.
#pragma once

#include <cstdint>
#include <tuple>

namespace at::cuda::philox {
__device__ inline std::tuple<uint64_t, uint64_t> unpack(int) { return {0, 0}; }
}
