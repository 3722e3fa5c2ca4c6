// For any CPU.
#include "cpu/kernels.h"

const qlinear::cpu::Kernels qlinear::cpu::kPortable = {arrange, multiply, expand};
