// Eight lanes in the compiler's own vector types, which it maps to any instruction set.
#pragma once

#include "cpu/problem.h"

#define QLINEAR_INLINE inline __attribute__((always_inline))

namespace qlinear::cpu {
namespace {

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
using DoubleShorts = int16_t __attribute__((vector_size(4 * kLanes)));

template <typename T>
QLINEAR_INLINE T load(const void* data) {
  T value;
  __builtin_memcpy(&value, data, sizeof value);
  return value;
}

template <typename To, typename From>
QLINEAR_INLINE To bits_as(From value) {
  return load<To>(&value);
}

// A narrow float without infinities, from its sign at bit 31 and its other bits at the bottom. No step has a
// subnormal number, which some CPUs take a hundred cycles over.
template <int kMantissaBits, int kBias, typename Float, typename Word>
QLINEAR_INLINE Float widened(Word sign, Word magnitude) {
  constexpr float kLeastNormal = 2.f / (1 << kBias);
  const Float if_normal = bits_as<Float>((magnitude << (23 - kMantissaBits)) + ((127u - kBias) << 23));
  const Float if_subnormal = 2.f * if_normal - kLeastNormal;
  return bits_as<Float>(bits_as<Word>(if_subnormal < if_normal ? if_subnormal : if_normal) | (sign & 0x80000000u));
}

QLINEAR_INLINE Floats from_halves(Shorts halves) {
#ifdef QLINEAR_HAS_F16C
  return __builtin_ia32_vcvtph2ps256(halves);
#else
  const Words words = Words(__builtin_convertvector(halves, Ints));
  return widened<10, 15, Floats>(words, words & 0x7fffu);
#endif
}

}  // namespace
}  // namespace qlinear::cpu
