"""Random blocks of experts, and a float64 oracle for them."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from helpers import E4M3, FP4_SCHEMES, SCHEMES, fake_quantize, fp4_weight, random_fp4, runs_weight_only
from qlinear import QuantExperts
from qlinear.kernels import expert_plans

BF16 = torch.bfloat16
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu() ** 2,
}


def random_expert(scheme, n, k, device, zeros=False, group_size=None):
    """What from_quantized takes, and the float64 weight. Scales vary widely, so that another's would show."""
    if scheme in FP4_SCHEMES:
        given = random_fp4(scheme, n, k, device, size=k**-0.5 / 4)
        return given, fp4_weight(*given)
    kind, rows, columns, _, _ = SCHEMES[scheme]
    rows, columns = n if rows == -1 else rows, group_size or (k if columns == -1 else columns)
    limit, shape = 8 if kind == "int4" else 128, (-(-n // rows), -(-k // columns))
    values = (torch.randn(n, k) * 70).to(E4M3) if kind == "e4m3" else torch.randint(-limit, limit, (n, k)).char()
    scales = (2 ** (3 * torch.rand(shape)) / (2 * limit * k**0.5)).to(BF16)
    offsets = torch.randint(-3, 4, shape).char() if zeros else torch.zeros(shape)
    spread = torch.arange(n)[:, None] // rows, torch.arange(k) // columns
    weight = (values.double() - offsets[spread]) * scales.double()[spread]
    return [one.to(device) for one in (values, scales, offsets)[: 2 + zeros]], weight.to(device)


@dataclass
class Block:
    layer: QuantExperts
    scheme: str
    weights: list  # gate_up and down, each [experts, n, k]
    biases: list
    gate: dict

    @classmethod
    def random(cls, scheme, count, hidden, inner, device, gate=None, bias=None, zeros=False, **options):
        gate = gate or {}
        shapes = [(inner if gate.get("order") == "ungated" else 2 * inner, hidden), (hidden, inner)]
        made = [[random_expert(scheme, *shape, device, zeros, **options) for _ in range(count)] for shape in shapes]
        biases = [bias and torch.randn(count, n, device=device).to(bias) for n, _ in shapes]
        given = [[tensors for tensors, _ in side] for side in made]
        layer = QuantExperts.from_quantized(
            *given, scheme, gate_up_bias=biases[0], down_bias=biases[1], **gate, **options
        )
        return cls(layer, scheme, [torch.stack([weight for _, weight in side]) for side in made], biases, gate)

    def routing(self, tokens, top_k, dtype=BF16):
        count, device = len(self.weights[0]), self.weights[0].device
        x = torch.randn(tokens, self.weights[0].shape[2], device=device).to(dtype)
        return x, torch.randint(count, (tokens, top_k), device=device), torch.rand(tokens, top_k, device=device) + 0.1

    def expected(self, x, index, factors):
        token, slot = ((index >= 0) & (index < len(self.weights[0]))).nonzero().T
        chosen, factor = index[token, slot], factors[token, slot, None].double()
        *_, kind, scope = SCHEMES[self.scheme]

        def project(rows, side):
            rows = rows.to(x.dtype)
            products = rows.new_zeros(len(rows), self.weights[side].shape[1], dtype=torch.float64)
            for expert in chosen.unique():
                own = rows[chosen == expert]
                own = fake_quantize(own, kind, scope) if kind and not runs_weight_only(self.scheme, x.device) else own
                products[chosen == expert] = own.double() @ self.weights[side][expert].T
            return products.to(x.dtype).double() + (0 if self.biases[side] is None else self.biases[side][chosen])

        before, order = self.gate.get("weighs_inputs"), self.gate.get("order")
        joined = project(x[token].float() * factor.float() if before else x[token], 0)
        activation = ACTIVATIONS[self.gate.get("activation", "silu")]
        if order == "interleaved":
            gate, up = joined[:, ::2].clamp(max=0.7), joined[:, 1::2].clamp(-0.7, 0.7)
            inner = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        else:
            gate, up = (joined, 1) if order == "ungated" else joined.chunk(2, 1)
            inner = activation(gate) * up
        return torch.zeros_like(x, dtype=torch.float64).index_add(
            0, token, project(inner, 1) * (1 if before else factor)
        )

    def check(self, x, index, factors, label="", expected=None):
        """Row by row. A last bit between the layers can flip an 8-bit code, which is worth more than a rounding."""
        found = self.layer(x, index, factors)
        expected = self.expected(x, index, factors) if expected is None else expected
        assert found.shape == x.shape and found.dtype == x.dtype
        bound = {None: 2 * torch.finfo(x.dtype).eps, "int8": 0.025, "e4m3": 0.06}[SCHEMES[self.scheme][3]]
        errors, sizes = (found - expected).norm(dim=1), expected.norm(dim=1)
        assert (errors <= bound * sizes).all(), (label, float((errors / sizes).nan_to_num().max()))
        return found

    def every_kernel(self, chosen=lambda kernels: kernels):
        """Forces the direct launches, and then each kernel that can take routed tiles, on either side."""
        projections, self.layer._most_direct_pairs = self.layer.projections(), 10**6
        yield ["direct"]
        self.layer._most_direct_pairs = 0
        ups, downs = (chosen(expert_plans.routable_kernels(*one.target())) for one in projections)
        for turn in range(max(len(ups), len(downs))):
            pair = ups[turn % len(ups)], downs[-1 - turn % len(downs)]
            for projection, kernel in zip(projections, pair, strict=True):
                projection.force(kernel)
            yield [kernel.name for kernel in pair]
