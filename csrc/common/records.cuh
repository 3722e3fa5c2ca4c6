// A lane's two scales and two integer zero points, from a record of any type. See docs/layout.md.
//
// In a short main loop a branch costs as much as ten instructions, and a loop for each type would multiply the
// build's time. So the types only choose offsets and selectors, once.
#pragma once

#include "common/codes.cuh"
#include "common/registers.cuh"

namespace qlinear {

class RecordReader {
 public:
  // The whole warp must call this. `base` is added to every record's address.
  __device__ RecordReader(const TiledWeight& weight, int lane, int base = 0)
      : weight_(weight), base_(base), pair_(lane / 4), half_(weight.scale_type == DType::kFloat16) {
    const bool wide = weight.scale_type == DType::kFloat32, has_zeros = size_of(weight.zero_type) == 1;
    scales_at_ = kept(base + lane / 4 * (wide ? 8 : 4));
    zeros_at_ = kept(base + lane / 4 * 2 + weight.zeros_offset * has_zeros);
    second_at_ = kept_uniform(4 * wide);
    first_bytes_ = kept_uniform(wide ? 0x3210 : 0x1044);
    second_bytes_ = kept_uniform(wide ? 0x3210 : 0x3244);
    zero_bytes_ = kept_uniform(has_zeros ? 0x4140 : 0x4444);
  }

  __device__ float2 scales(const uint8_t* record) const {
    const uint32_t first = *reinterpret_cast<const uint32_t*>(record + scales_at_);
    const uint32_t second = *reinterpret_cast<const uint32_t*>(record + second_at_ + scales_at_);
    float2 pair = {__uint_as_float(permute_bytes(first, 0, first_bytes_)),
                   __uint_as_float(permute_bytes(second, 0, second_bytes_))};
    asm("{ .reg .pred half; .reg .b16 low, high; setp.ne.u32 half, %3, 0; mov.b32 {low, high}, %2;"
        "  @half cvt.f32.f16 %0, low; @half cvt.f32.f16 %1, high; }"
        : "+f"(pair.x), "+f"(pair.y)
        : "r"(first), "r"(int(half_)));
    return pair;
  }

  // For scales that are known to be of type T.
  template <typename T>
  __device__ Pair<T> native_scales(const uint8_t* record) const {
    return *reinterpret_cast<const Pair<T>*>(record + scales_at_);
  }

  __device__ uint32_t fp4_scales(const uint8_t* record) const {
    return *reinterpret_cast<const uint32_t*>(record + scales_at_);
  }

  // An int8 in the low byte of each half. Both are 0 if the record has none.
  __device__ uint32_t zeros(const uint8_t* record) const {
    return permute_bytes(*reinterpret_cast<const uint16_t*>(record + zeros_at_), 0, zero_bytes_);
  }

  __device__ float2 float_zeros(const uint8_t* record) const {
    return load_float_pair(record + base_ + weight_.zeros_offset, weight_.zero_type, pair_);
  }

 private:
  const TiledWeight& weight_;
  int base_, pair_;
  int scales_at_, zeros_at_, second_at_;
  uint32_t first_bytes_, second_bytes_, zero_bytes_;
  bool half_;
};

}  // namespace qlinear
