"""What GPTQ needs to know of the tokens that reach a layer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

TOKEN_CAP = 3.0  # times the median norm


@contextmanager
def fast_products() -> Iterator[None]:
    """Lets a GPU's tensor cores multiply float32, with 11 bits of each factor. Those errors average out over tokens."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before


class Moments:
    """Sums over tokens, for the layers that share an input. X is that input in the partly quantized model."""

    def __init__(self, k: int, device: torch.device, caps_tokens: bool = False) -> None:
        """With `caps_tokens`, one that is far larger than most counts as if it were not. Such is a sequence's first
        token in some layers, where it would outweigh all the others together."""
        self.tokens, self._caps_tokens = 0, caps_tokens
        self.hessian = torch.zeros(k, k, device=device)  # X'X
        self.drifts: dict[str, Tensor] = {}  # D'X, where D is what a layer's output lacks of the float model's

    @fast_products()
    def add(self, x: Tensor, lacking: Mapping[str, Tensor] | None = None, importance: Tensor | None = None) -> None:
        """`importance` weighs each token's squared error."""
        x = x.reshape(-1, x.shape[-1]).float()
        factors = x.new_ones(len(x), 1) if importance is None else importance.sqrt()[:, None]
        if self._caps_tokens:
            norms = x.norm(dim=1, keepdim=True)
            cap = TOKEN_CAP * norms.where(norms > 0, torch.nan).nanmedian()
            factors *= (cap / norms).where(norms > cap, 1)
        x = x * factors
        self.tokens += len(x)
        self.hessian.addmm_(x.T, x)
        for name, difference in (lacking or {}).items():
            rows = difference.reshape(len(x), -1) * factors
            if name not in self.drifts:
                self.drifts[name] = x.new_zeros(rows.shape[1], x.shape[1])
            self.drifts[name].addmm_(rows.T, x)
