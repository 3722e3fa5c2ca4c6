"""Why vLLM 0.33 would not serve a compressed-tensors checkpoint, or not exactly, by its source."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from qlinear.notices import Notices
from qlinear.scheme import ALL, Scheme

FUSED = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "gate_up", "up_proj": "gate_up"}


def vllm_obstacles(layers: Mapping[str, tuple[Scheme, int, int]], float_layers: list[str]) -> Notices:
    """`layers` has each quantized layer's scheme, N and K."""
    found = Notices()
    together: dict[tuple[str, str], dict[str, Scheme | None]] = defaultdict(dict)
    for name in (*layers, *float_layers):
        parent, _, leaf = name.rpartition(".")
        if leaf in FUSED:
            together[parent, FUSED[leaf]][name] = layers[name][0] if name in layers else None
    for name, (scheme, n, k) in layers.items():
        for obstacle in _obstacles(scheme, n, k):
            found.add(obstacle, name)
    for parts in together.values():
        schemes = set(parts.values())
        if len(schemes) > 1:
            found.add("it fuses q/k/v and gate/up, so the parts need one scheme", next(iter(parts)))
        elif len(parts) > 1 and (common := schemes.pop()) and common.block_rows == ALL:
            found.add("it rounds weights with one scale again where it fuses them", next(iter(parts)))
    return found


def _obstacles(scheme: Scheme, n: int, k: int) -> Iterator[str]:
    if scheme.activation_scope == "group" and k % 128:
        yield "its activation groups need K to be a multiple of 128"
    if scheme.name == "w4a8-fp8":
        if scheme.group_size != 128 or not scheme.symmetric or n % 128 or k % 128:
            yield "its W4A8 FP8 needs groups of 128, no zero points, and N and K that are multiples of 128"
        else:
            yield "its W4A8 FP8 needs Hopper and bf16, and rounds the scaled weights to e4m3"
