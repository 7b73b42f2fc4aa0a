// An entry point for FlashAttention-2's forward kernel. Names in capitals are macros from spec.py.
#include "flash_fwd_kernel.h"

// The kernel reads its arguments by these names. spec.py has the same layout, as `Arguments`.
struct Arguments {
    void *q_ptr, *k_ptr, *v_ptr, *o_ptr, *softmax_lse_ptr;
    int64_t q_batch_stride, q_row_stride, q_head_stride;
    int64_t k_batch_stride, k_row_stride, k_head_stride;
    int64_t v_batch_stride, v_row_stride, v_head_stride;
    int64_t o_batch_stride, o_row_stride, o_head_stride;
    int b, h, h_k, h_h_k_ratio, seqlen_q, seqlen_k, d, total_q;
    float scale_softmax, scale_softmax_log2;

    // The features that the example leaves out: ragged batches, windows, dropout, ALiBi and caps.
    static constexpr int window_size_left = -1, window_size_right = CAUSAL ? 0 : -1;
    static constexpr int seqlen_knew = 0, seqlen_q_rounded = 0, seqlen_k_rounded = 0;
    static constexpr int philox_args = 0, p_dropout_in_uint8_t = 255, alibi_slopes_batch_stride = 0;
    static constexpr float rp_dropout = 1, softcap = 0;
    static constexpr bool unpadded_lse = false, seqlenq_ngroups_swapped = false;
    static constexpr bool is_seqlens_k_cumulative = true;
    static constexpr int *cu_seqlens_q = nullptr, *cu_seqlens_k = nullptr;
    static constexpr int *leftpad_k = nullptr, *seqused_k = nullptr;
    static constexpr void *knew_ptr = nullptr, *p_ptr = nullptr, *alibi_slopes_ptr = nullptr;
    static constexpr uint64_t *rng_state = nullptr;
};

using Traits = Flash_fwd_kernel_traits<HEAD_DIM, TILE_M, TILE_N, WARPS, Q_IN_REGISTERS,
                                       Q_LENDS_MEMORY, cutlass::ELEMENT>;
static_assert(Traits::kSmemSize == SHARED_BYTES);

extern "C" __global__ void flash2_attention(const __grid_constant__ Arguments arguments) {
    constexpr bool dropout = false, window = false, alibi = false, capped = false, keep_p = false;
    constexpr bool whole_head = true;
    const int tile = LONGEST_FIRST ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    flash::compute_attn_1rowblock<Traits, dropout, CAUSAL, window, alibi, WHOLE_TILES, whole_head,
                                  capped, keep_p>(arguments, blockIdx.y, blockIdx.z, tile);
}
