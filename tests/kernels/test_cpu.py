"""The CPU's kernels, in both instruction sets. test_values.py checks them against float64 too."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from helpers import A8_SCHEMES, E4M3, activations, every_kernel, make_case
from qlinear import QuantLinear
from qlinear.kernels import cpu, reference

COMPILED = (cpu.DIRECT, cpu.GEMM)


@pytest.fixture(autouse=True, params=sorted({False, cpu.ALLOWS_AVX2}), ids=lambda has: "avx2" if has else "portable")
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(cpu, "ALLOWS_AVX2", request.param)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def on(kernel, layer, x):
    layer.force_kernel(kernel)
    return layer(x)


def test_the_kernel_follows_the_tokens_and_the_type():
    layer = make_case(16, 64, "cpu").layer
    assert [layer.kernel_for(x) for x in (1, torch.ones(4, 100, 64), torch.ones(64).double())] == list(cpu.KERNELS)
    with pytest.raises(ValueError, match="available_kernels"):
        layer.force_kernel("stream-32x8-w8")
    layer.force_kernel("reference")
    assert layer.kernel_for(1) == "reference"


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 7), (1, 1, 1), (3, 17, 65), (35, 300, 1000), (2, 290, 4100)])
def test_any_shape_on_several_threads(variant, threads, m, n, k):
    threads(3)
    case, x = (
        make_case(n, k, "cpu", bias=torch.bfloat16, **variant),
        activations(m, k, device="cpu", dtype=torch.float32),
    )
    case.check_each(x, every_kernel)


@pytest.mark.parametrize("kernel", COMPILED)
@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "mxfp4"},
        {"scheme": "nvfp4"},
        {"group_size": 32, "zeros": torch.float16, "scale_dtype": torch.float32, "act_order": True},
        {"scheme": "w8a16", "group_size": 256, "zeros": torch.int8},
        {"scale_dtype": torch.float16, "scales": lambda shape: 2.0 ** torch.randint(-24, 15, shape)},
    ],
    ids=["mxfp4", "nvfp4", "int4", "int8", "subnormal scales"],
)
def test_an_identity_gives_the_weights_to_the_bit(kernel, options):
    layer = make_case(40, 600, "cpu", **options).layer
    assert torch.equal(on(kernel, layer, torch.eye(600)).T, layer.dequantize())


@pytest.mark.parametrize("kernel", COMPILED)
def test_every_e4m3_weight(kernel):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8).view(E4M3)
    layer = QuantLinear.from_quantized(codes[None], torch.ones(1, 1), scheme="fp8-channel", input_scale=1.0)
    assert torch.equal(on(kernel, layer, torch.eye(254))[:, 0], codes.float())


@pytest.mark.parametrize("kernel", COMPILED)
@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        *((scheme, {}) for scheme in A8_SCHEMES),
        ("w8a8-int8", {"symmetric_activations": False}),
        ("w8a8-int8", {"input_scale": 0.5, "input_zero": -7}),
        ("fp8-channel", {"input_scale": 1.0}),
    ],
    ids=str,
)
def test_activations_are_the_references_to_the_bit(kernel, scheme, options):
    k, is_block = 200, scheme == "fp8-block"
    values, scales = (
        torch.eye(k).to(E4M3 if scheme.startswith("fp8") else torch.int8),
        torch.ones(1 + is_block, 1 + is_block),
    )
    layer = QuantLinear.from_quantized(values, scales, scheme=scheme, group_size=128 if is_block else -1, **options)
    x = torch.randn(40, k) * 2.0 ** torch.randint(-14, 9, (40, k))
    x[0], x[1], x[2] = 0, torch.arange(k) / 4 - 20, torch.arange(k) / 1024  # with many ties
    x[3, 5], x[4, 150], x[5, 7], x[6, 0] = torch.nan, torch.inf, -torch.inf, -torch.nan
    wanted = reference.linear(x, layer.packed, None)
    torch.testing.assert_close(on(kernel, layer, x), wanted, rtol=0, atol=0, equal_nan=True)


def test_threads_and_modes_do_not_share_scratch():
    cases, x = [make_case(600, 500, "cpu") for _ in range(4)], torch.randn(100, 500)

    def check(case):
        for mode in (True, False) * 5:
            with torch.inference_mode(mode):
                case.check(x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, cases))


def test_a_direct_row_has_the_same_bits_in_any_batch_on_any_threads(threads):
    layer, x = make_case(200, 700, "cpu").layer, torch.randn(37, 700)
    threads(1)
    alone = torch.stack([layer(row) for row in x])
    threads(4)
    assert torch.equal(on(cpu.DIRECT, layer, x), alone)


@pytest.mark.parametrize("buffer", ["codes", "groups"])
@pytest.mark.parametrize("m", [1, 100])
def test_a_buffer_of_the_wrong_size_is_refused(scheme, buffer, m):
    layer = make_case(300, 300, "cpu", scheme=scheme).layer
    setattr(layer, buffer, getattr(layer, buffer)[:-1] if len(getattr(layer, buffer)) > 1 else torch.ones(1).byte())
    with pytest.raises(RuntimeError, match=f"{buffer} should hold"):
        layer(torch.ones(m, 300))


def test_without_the_library_the_reference_runs_and_says_so_once(monkeypatch):
    monkeypatch.setattr(cpu, "HAS_KERNELS", False)
    case = make_case(16, 64, "cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        case.check(torch.randn(2, 64))
        case.check(torch.randn(2, 64))
    assert ["slow PyTorch reference. Install g++" in str(one.message) for one in caught] == [True]
    assert (case.layer.kernel_for(1), case.layer.available_kernels()) == ("reference", [])


def test_an_exported_program_runs_in_a_process_that_builds_no_layer(tmp_path):
    layer, x = torch.nn.Sequential(make_case(16, 64, "cpu").layer), torch.ones(2, 64)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    code = "import sys, torch, qlinear; print(torch.export.load(sys.argv[1]).module()(torch.ones(2, 64)).tolist())"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "layer.pt2"], text=True).strip() == str(
        layer(x).tolist()
    )
