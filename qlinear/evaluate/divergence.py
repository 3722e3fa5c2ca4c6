"""How far one model's next-token distributions lie from another's."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

POSITIONS_AT_ONCE = 128  # bounds the float32 scratch under a large vocabulary


class Divergence(NamedTuple):
    kl: float  # KL(reference || other), in nats per token
    stderr: float  # over texts; NaN with only one
    agreement: float  # the share of positions with the same likeliest token
    tokens: int

    def __str__(self) -> str:
        spread = "" if math.isnan(self.stderr) else f" ± {self.stderr:.4f}"
        return f"{self.kl:.4f}{spread} nats per token over {self.tokens} tokens; same top token at {self.agreement:.1%}"


@torch.no_grad()
def logits_of(model: Any, texts: Iterable[Sequence[int]]) -> Iterator[Tensor]:
    """On the CPU, for every position that has a next token."""
    for tokens in texts:
        ids = torch.tensor([tokens], device=model.device)
        for_decoder = {"labels": ids} if model.config.is_encoder_decoder else {}
        yield model(ids, use_cache=False, **for_decoder).logits[0, :-1].cpu()


def divergence(reference: Iterable[Tensor], other: Iterable[Tensor]) -> Divergence:
    rows = []
    for pair in zip(reference, other, strict=True):
        total = agreed = 0.0
        for ours, theirs in zip(*(logits.split(POSITIONS_AT_ONCE) for logits in pair), strict=True):
            p, q = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
            total += float((p.exp() * (p - q)).where(p != -math.inf, 0).sum())  # a NaN must come through
            agreed += float((p.argmax(-1) == q.argmax(-1)).sum())
        rows.append((total, agreed, len(pair[0])))
    totals, agreements, counts = torch.tensor(rows, dtype=torch.float64).T
    kl = totals.sum() / counts.sum()
    stderr = (totals - kl * counts).std() * len(rows) ** 0.5 / counts.sum() if len(rows) > 1 else math.nan
    return Divergence(float(kl), float(stderr), float(agreements.sum() / counts.sum()), int(counts.sum()))
