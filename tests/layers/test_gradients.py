import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from helpers import check_product, make_case
from qlinear import QuantLinear
from qlinear.kernels import reference
from qlinear.layers import gradients

BF16 = torch.bfloat16


def check_gradient(case, run, x):
    x = x.detach().requires_grad_()
    y = run(x)
    y.backward(grad := torch.randn_like(y))
    assert x.grad.dtype == x.dtype
    check_product(x.grad.to(y.dtype), grad.double(), case.weight.T, 0)


def test_the_gradient_of_a_residual_has_the_layers_term(device, dtype, variant):
    case = make_case(128, 128, device, **variant)
    x = torch.randn(2, 3, 128, device=device, dtype=dtype, requires_grad=True)
    (x + case.layer(x)).backward(grad := torch.randn_like(x))
    check_product(x.grad, grad.double(), case.weight.T, grad.double())


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.filterwarnings("ignore:qlinear.*slow PyTorch reference")
def test_chunks_of_rows_add_up(device, dtype, variant, monkeypatch):
    monkeypatch.setattr(gradients, "CHUNK_ELEMENTS", 50 * 200)
    zeros = torch.int8 if variant["scheme"].startswith("w4") else None
    case = make_case(300, 200, device, zeros=zeros, **variant)
    check_gradient(case, case.layer, torch.randn(5, 200, device=device, dtype=dtype))


@pytest.mark.parametrize("shape", [(200,), (0, 200), (2, 0, 200)], ids=str)
def test_lone_and_empty_input(device, shape):
    case = make_case(40, 200, device)
    check_gradient(case, case.layer, torch.randn(shape, device=device, dtype=BF16))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.size = max(self.size, result.nbytes if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("compiled", [False, True])
def test_no_float_weight_is_kept_or_ever_whole(device, scheme, compiled, monkeypatch):
    monkeypatch.setattr(gradients, "CHUNK_ELEMENTS", 128 * 256)
    layer, saved = make_case(2048, 256, device, scheme=scheme).layer, []
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    x = torch.randn(2, 256, device=device, dtype=BF16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        loss = run(x).sum()
    assert {one.data_ptr() for one in saved} <= {one.data_ptr() for one in layer.buffers()} and saved
    with LargestTensor() as largest:
        loss.backward()
    assert 0 < largest.size <= 4 * gradients.CHUNK_ELEMENTS


@pytest.mark.gpu
def test_backward_through_a_huge_head_takes_little_memory():
    layer = make_case(65536, 4096, "cuda").layer  # 1 GiB as float32
    x = torch.randn(8, 4096, device="cuda", dtype=BF16, requires_grad=True)
    loss = layer(x).sum()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss.backward()
    assert torch.cuda.max_memory_allocated() - before < 256 << 20


def test_autocast(device):
    case = make_case(40, 200, device, bias=torch.float32)
    with torch.autocast(device, BF16):
        check_gradient(case, case.layer, torch.randn(3, 200, device=device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    case = make_case(40, 200, device)
    x = torch.randn(3, 200, device=device, dtype=BF16)
    check_gradient(case, lambda x: checkpoint(case.layer, x, use_reentrant=reentrant), x)


def test_compiled_with_dynamic_shapes(device, variant):
    case = make_case(40, 200, device, **variant)
    torch.compiler.reset()
    run = torch.compile(
        case.layer, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for m in (7, 3):
        check_gradient(case, run, torch.randn(m, 200, device=device, dtype=BF16))


def test_compiled_on_the_reference(monkeypatch):
    """As float32 input is on a GPU, where the compiler sees the reference's steps instead of one op."""
    case = make_case(40, 200, "cpu")
    monkeypatch.setattr(QuantLinear, "multiply", lambda layer, x, bias: reference.linear(x, layer.packed, bias))
    torch.compiler.reset()
    check_gradient(case, torch.compile(case.layer, fullgraph=True, backend="aot_eager"), torch.randn(3, 200))


def test_second_derivatives():
    layer = make_case(8, 32, "cpu").layer
    x = torch.randn(2, 32, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x).tanh(), x)


def test_forward_mode_is_refused_rather_than_zero(device):
    layer, x = make_case(40, 200, device).layer, torch.randn(2, 200, device=device, dtype=BF16)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(x, x))
    assert layer(x).shape == (2, 40)
