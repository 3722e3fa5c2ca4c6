import pytest
import torch
from hypothesis import settings

from helpers import FP4_SCHEMES, SCHEMES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return request.param


@pytest.fixture(params=[name for name in SCHEMES if name not in FP4_SCHEMES])
def float_scaled(request):
    """The schemes whose scales may be any floats."""
    return request.param


@pytest.fixture(params=[*SCHEMES, "w4a16 act-order", "w4a8-int8 act-order"])
def variant(request):
    """Keywords of make_case, for each different chain of kernels."""
    scheme, _, act_order = request.param.partition(" ")
    return {"scheme": scheme} | ({"act_order": True, "group_size": 64} if act_order else {})
