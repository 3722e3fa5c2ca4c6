"""What quantizing a checkpoint will do, or has done."""

import statistics
from dataclasses import dataclass, field

from qlinear.notices import Notices, table
from qlinear.quantize.blocks import Target


@dataclass
class LayerSummary:
    target: Target
    n: int
    k: int
    weight_error: float | None = None  # relative L2 distances
    output_error: float | None = None  # on the calibration tokens


@dataclass
class Summary:
    """Print it."""

    layers: dict[str, LayerSummary] = field(default_factory=dict)
    floats: Notices = field(default_factory=Notices)  # from a reason to the weights that stay float for it
    notices: Notices = field(default_factory=Notices)
    vllm: Notices = field(default_factory=Notices)  # why it could not serve the result, or not exactly
    bytes_before: int = 0
    bytes_after: int = 0
    written: str | None = None  # the folder; None for a dry run

    def __str__(self) -> str:
        rows = [["layer", "N x K", "scheme", *["weight error", "output error"] * bool(self.written)]]
        for name, layer in self.layers.items():
            scheme = f"{layer.target.scheme}{', static' * layer.target.static}"
            errors = ["" if error is None else f"{error:.2%}" for error in (layer.weight_error, layer.output_error)]
            rows.append([name, f"{layer.n} x {layer.k}", scheme, *errors][: len(rows[0])])
        if not any(layer.output_error is not None for layer in self.layers.values()):
            rows = [row[:4] for row in rows]
        before, after = (f"{size / 2**20:.1f} MiB" for size in (self.bytes_before, self.bytes_after))
        size = f"{before} -> {'' if self.written else 'about '}{after}"
        lines = [*table(rows), "", f"{len(self.layers)} layers; {size}"]
        if self.written:
            by_name = {name: layer.output_error or layer.weight_error or 0 for name, layer in self.layers.items()}
            worst = max(by_name, key=by_name.__getitem__)
            lines.append(f"Error: {statistics.mean(by_name.values()):.2%} on average, {by_name[worst]:.2%} in {worst}")
        lines += [f"Float, {line}" for line in self.floats.lines()]
        lines += [f"Note: {line}" for line in self.notices.lines()]
        lines += [f"vLLM: {line}" for line in self.vllm.lines()] or ["vLLM: no known obstacle"]
        return "\n".join([*lines, f"Wrote {self.written}" if self.written else "Dry run: nothing was written"])
