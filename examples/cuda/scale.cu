// Each CTA scales one tile for one copy. The CTAs of a cluster need the same tile, so the first of
// them loads it for all, with a TMA multicast. CLUSTER, TILE_ROWS and TILE_COLUMNS are macros.
#include <cuda.h>

#include <cuda/ptx>

namespace ptx = cuda::ptx;
constexpr int ELEMENTS = TILE_ROWS * TILE_COLUMNS;

extern "C" __global__ void scale(const __grid_constant__ CUtensorMap matrix,
                                 const __grid_constant__ CUtensorMap out, const float *factors,
                                 int copies) {
    __shared__ alignas(128) float tile[ELEMENTS];
    __shared__ uint64_t loaded;
    const int copy = blockIdx.x, row = blockIdx.y * TILE_ROWS, column = blockIdx.z * TILE_COLUMNS;
    const bool leader = threadIdx.x == 0;

    if (leader) {
        ptx::mbarrier_init(&loaded, 1);
        ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &loaded,
                                       sizeof(tile));
    }
    ptx::barrier_cluster_arrive();  // every CTA's barrier must be ready before the load signals it
    ptx::barrier_cluster_wait();
    if (leader && ptx::get_sreg_cluster_ctarank() == 0) {
        const uint16_t everyone = (1 << CLUSTER) - 1;
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &matrix,
                                  {column, row}, &loaded, everyone);
    }
    const float factor = copy < copies ? factors[copy] : 0;
    while (!ptx::mbarrier_try_wait_parity(&loaded, 0)) {
    }
    ptx::barrier_cluster_arrive();

    for (int index = threadIdx.x; index < ELEMENTS; index += blockDim.x) tile[index] *= factor;
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
    if (leader) {  // TMA drops whatever lies outside the tensor
        ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &out, {column, row, copy},
                                  tile);
        ptx::cp_async_bulk_commit_group();
        ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    }
    ptx::barrier_cluster_wait();  // the first CTA stays until its load has reached the others
}
