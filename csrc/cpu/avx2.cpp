// For x86 with AVX2, and so with FMA and F16C.
#include "cpu/problem.h"

#if defined(__x86_64__) && !defined(__clang__)
#pragma GCC target("avx2,fma,f16c")
#define QLINEAR_HAS_F16C
#endif
#include "cpu/kernels.h"

const qlinear::cpu::Kernels qlinear::cpu::kAvx2 = {arrange, multiply, expand};
