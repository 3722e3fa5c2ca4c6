"""The heuristic's own choice, for every scheme, over the sizes that models have."""

import pytest
import torch

from helpers import check_product, make_case

SIZES = (1024, 1280, 2048, 4096, 8192, 16384, 32768)
BATCHES = [2**power for power in range(9)]


@pytest.mark.gpu
@pytest.mark.sweep
@pytest.mark.parametrize("n", SIZES)
def test_sweep(scheme, n):
    if torch.cuda.mem_get_info()[1] < 48 * n * max(SIZES):
        pytest.skip("the float64 oracle needs more GPU memory")
    for k in SIZES:
        case = make_case(n, k, "cuda", scheme=scheme)
        inputs = [torch.randn(m, k, device="cuda", dtype=torch.bfloat16) for m in BATCHES]
        outputs, seen = torch.cat([case.layer(x) for x in inputs]), torch.cat([case.seen(x) for x in inputs])
        check_product(outputs, seen, case.weight, case.bias, f"K={k}")
        del case
