// For x86 with AVX2.
#include "cpu/problem.h"

#ifdef __x86_64__
#pragma GCC target("avx2,fma")
#endif
#include "cpu/kernels.h"

const qlinear::cpu::Kernels qlinear::cpu::kAvx2 = {arrange, multiply, expand};
