import itertools

import pytest
import torch

from qlinear.activations import activations_of
from qlinear.number_types import decode
from qlinear.quantize.feedback import round_by_diagonals
from qlinear.quantize.gptq import Solver
from qlinear.quantize.moments import Moments
from qlinear.quantize.rounding import quantize_weight
from qlinear.scheme import load_scheme, presets

N, K = 40, 320


def correlated(tokens, device):
    mixing = torch.randn(K, K, generator=torch.Generator().manual_seed(1)) * torch.logspace(0, -1.5, K)[:, None]
    return (torch.randn(tokens, K) @ mixing).to(device)


def solver_for(x, lacking=None):
    moments = Moments(K, x.device)
    for index, part in enumerate(x.chunk(3)):
        moments.add(part, None if lacking is None else {"layer": lacking.chunk(3)[index]})
    return Solver(moments)


@pytest.mark.parametrize("name", presets())
def test_it_beats_rounding_on_tokens_that_it_has_not_seen(device, name):
    scheme, weight, unseen = load_scheme(name), torch.randn(N, K, device=device), correlated(500, device)
    quantized = solver_for(correlated(4000, device)).quantize(weight, scheme, torch.bfloat16)
    errors = [(unseen @ (one.dequantize() - weight).T).norm() for one in (quantized, quantize_weight(weight, scheme))]
    low, high = scheme.weights.low, scheme.weights.high
    assert errors[0] < 0.7 * errors[1]
    assert quantized.g_idx is None and low <= decode(quantized.values).min() <= decode(quantized.values).max() <= high


def test_it_makes_up_for_error_in_its_input():
    weight, exact, scheme = torch.randn(N, K), correlated(4000, "cpu"), load_scheme("w8a16")
    solver = solver_for(0.9 * exact, 0.1 * exact @ weight.T)
    quantized = solver.quantize(weight, scheme, torch.bfloat16, drift=solver.moments.drifts["layer"]).dequantize()
    wanted = exact @ weight.T
    assert (0.9 * exact @ quantized.T - wanted).norm() / wanted.norm() == pytest.approx(0.05, abs=0.005)  # half of it
    assert solver.output_error(weight, 1.25 * weight) == pytest.approx(0.25, rel=1e-3)


@pytest.mark.parametrize(
    "x", [torch.zeros(9, K), torch.ones(9, K), torch.eye(3, K) * 1e15], ids=["zero", "rank 1", "huge"]
)
@pytest.mark.parametrize("name", ["w4a16", "w4a16-asym", "fp8-block"])
@pytest.mark.parametrize("fisher", [[], [torch.ones(N, N)], [torch.zeros(9, 9), torch.eye(N - 9)]], ids=len)
def test_degenerate_inputs_leave_a_sound_weight(x, name, fisher):
    weight = torch.randn(N, K)
    weight[0] = 0
    quantized = solver_for(x).quantize(weight, load_scheme(name), torch.bfloat16, fisher=fisher).dequantize()
    assert (quantized - weight).norm() < 0.15 * weight.norm() and not quantized[0].any()


def test_activations_do_not_restrict_the_scales():
    weight = torch.randn(N, K)
    scales = [quantize_weight(weight, load_scheme(name)).scales for name in ("w4a16", "w4a8-int8")]
    assert torch.equal(*scales) and (scales[0] < 0).any()


def test_static_ranges_cover_what_was_seen():
    assert activations_of(load_scheme("fp8-tensor")).covering(-896, 3) == (2, 0)
    assert activations_of(load_scheme("w8a8-int8")).covering(-1, 254) == (2, 0)
    assert activations_of(load_scheme("w8a8-int8", symmetric_activations=False)).covering(-10, 500) == (2, -123)
    assert activations_of(load_scheme("fp8-tensor")).covering(0, 0).scale > 0


def test_a_huge_token_can_be_kept_from_spoiling_the_others():
    x, weight, scheme = correlated(2000, "cpu"), torch.randn(N, K), load_scheme("mxfp4")
    with_huge = torch.cat([3000 * correlated(4, "cpu"), torch.zeros(3000, K), x])
    errors = []
    for tokens, caps_tokens in ((x, False), (with_huge, True), (with_huge, False)):
        (moments := Moments(K, x.device, caps_tokens)).add(tokens)
        errors.append((x @ (Solver(moments).quantize(weight, scheme, torch.bfloat16).dequantize() - weight).T).norm())
    assert errors[1] < 1.05 * errors[0] < 0.8 * errors[2]


@pytest.mark.parametrize(("n", "k"), [(1, 1), (70, 33), (32, 96)])
def test_diagonals_give_what_rounding_one_element_at_a_time_gives(device, n, k):
    kind, weight = load_scheme("w4a16").weights, torch.randn(n, k).double()
    scales, zeros = 0.3 + torch.rand(n, k).double(), torch.randint(-3, 3, (n, k)).double()
    rows, columns = (torch.eye(size).double() + 0.1 * torch.randn(size, size).triu(1) for size in (n, k))
    found = round_by_diagonals(
        *(one.to(device) for one in (weight, scales, zeros)), kind, columns.to(device), rows.to(device)
    )
    for i, j in itertools.product(range(n), range(k)):
        code = (weight[i, j] / scales[i, j] + zeros[i, j]).round().clamp(-8, 7)
        assert found[i, j].item() == code
        weight -= (weight[i, j] - (code - zeros[i, j]) * scales[i, j]) * rows[i].outer(columns[j])


@pytest.mark.parametrize("name", presets())
def test_rows_make_up_for_each_other_where_it_matters(device, name):
    scheme, weight, x = load_scheme(name), torch.randn(N, K, device=device), correlated(4000, device)
    solver, readout = solver_for(x), torch.randn(N // 4, N, device=device)
    errors = [
        (
            x @ (solver.quantize(weight, scheme, torch.bfloat16, fisher=fisher).dequantize() - weight).T @ readout.T
        ).norm()
        for fisher in ([readout.T @ readout], [])
    ]
    assert errors[0] < 0.85 * errors[1]


def test_tokens_count_by_their_importance():
    x, lacking = torch.randn(6, K), torch.randn(6, N)
    weighted, repeated = Moments(K, x.device), Moments(K, x.device)
    weighted.add(x, {"layer": lacking}, torch.tensor([2.0, 2, 2, 0, 0, 0]))
    repeated.add(x[:3].repeat(2, 1), {"layer": lacking[:3].repeat(2, 1)})
    torch.testing.assert_close((weighted.hessian, weighted.drifts), (repeated.hessian, repeated.drifts))
