// Copies of boxes and between the CTAs of a cluster, and the tensor maps that guide them.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <climits>

#include "common/device.h"
#include "common/problem.h"
#include "sm90/bulk_copy.cuh"

namespace qlinear {

constexpr int kSwizzleBytes = 128;

__device__ inline void copy_box(uint8_t* shared, const CUtensorMap* map, int column, int row, Barrier& done,
                                CacheHint hint = CacheHint::EVICT_NORMAL) {
  cute::SM90_TMA_LOAD_2D::copy(map, reinterpret_cast<uint64_t*>(&done), uint64_t(hint), shared, column, row);
}

// Writes `value` to the same shared address in another CTA of the cluster, and counts it on that CTA's `done`.
__device__ inline void send(const float4& value, float4* shared, Barrier& done, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   cute::set_block_rank(cute::cast_smem_ptr_to_uint(shared), rank)),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
               "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(&done), rank))
               : "memory");
}

// Describes `operand` in swizzled boxes that are 128 or 64 bytes wide. Past its edges, reads give zeros and writes
// are dropped.
inline CUtensorMap make_tensor_map(const Operand& operand, int box_rows, int box_bytes, int device) {
  // Asking the runtime for the driver's function saves linking against libcuda, which build machines lack.
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    require(function != nullptr, "the driver lacks TMA support; update it");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const int size = size_of(operand.type);
  const CUtensorMapDataType type = size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const cuuint64_t sizes[] = {cuuint64_t(operand.columns), cuuint64_t(operand.rows)};
  const cuuint64_t strides[] = {cuuint64_t(operand.stride) * size};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / size), cuuint32_t(box_rows)};
  const cuuint32_t element_strides[] = {1, 1};
  const CUtensorMapSwizzle swizzle = box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap map;
  check_cuda(cudaSetDevice(device));  // binds the context, which a thread that has not used CUDA yet lacks
  const CUresult status = encode(&map, type, 2, const_cast<void*>(operand.data), sizes, strides, box, element_strides,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "the driver refused a tensor map");
  return map;
}

// An operand's boxes, one to a tile. Rows beyond its edge would take several times as long as real ones, so the last
// box is cut short. The rest of that tile keeps stale data, whose sums are dropped.
struct Boxes {
  CUtensorMap first, last;
  int rows, tile_rows;

  Boxes() = default;
  Boxes(const Operand& operand, int tile_rows, int device)
      : first(make_tensor_map(operand, std::min(operand.rows, tile_rows), kSwizzleBytes, device)),
        rows(operand.rows),
        tile_rows(tile_rows) {
    if (rows > tile_rows && rows % tile_rows != 0)
      last = make_tensor_map(operand, rows % tile_rows, kSwizzleBytes, device);
  }

  // For tiles that start at any row, as those of experts do. Every box is then whole.
  void never_cut() { tile_rows = std::min(rows, tile_rows), rows = INT_MAX; }

  __device__ const CUtensorMap* map_at(int row) const { return row > 0 && rows - row < tile_rows ? &last : &first; }
  __device__ int bytes_at(int row) const { return min(rows - row, tile_rows) * kSwizzleBytes; }
};

}  // namespace qlinear
