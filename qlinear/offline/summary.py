"""What quantizing a checkpoint will do, or has done."""

import statistics
from collections import Counter
from dataclasses import dataclass, field

from qlinear.notices import Notices, left_behind, some_of, table
from qlinear.offline.block import Target

SELF_CALIBRATION = "Not calibrated. --calibration self is more accurate, above all at 4 bits, and needs no text"


@dataclass
class LayerSummary:
    target: Target
    n: int
    k: int
    is_conv1d: bool
    weight_error: float | None = None  # relative L2 distances
    output_error: float | None = None  # on the calibration tokens

    @property
    def scheme(self) -> str:
        return f"{self.target.scheme}{', static' * self.target.static}"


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
    left: list[str] = field(default_factory=list)  # the source's other files, which were not copied
    has_tokenizer: bool = True
    could_calibrate_itself: bool = False  # and has no calibration
    resumed: list[str] = field(default_factory=list)  # the blocks that an interrupted run had finished

    def table(self) -> str:
        """A row for each layer."""
        rows = [["layer", "N x K", "scheme", *["weight error", "output error"] * bool(self.written)]]
        for name, layer in self.layers.items():
            errors = ["" if error is None else f"{error:.2%}" for error in (layer.weight_error, layer.output_error)]
            rows.append([name, f"{layer.n} x {layer.k}", layer.scheme, *errors][: len(rows[0])])
        if not any(layer.output_error is not None for layer in self.layers.values()):
            rows = [row[:4] for row in rows]
        return table(rows)

    def __str__(self) -> str:
        """With the warnings last, where a terminal shows them."""
        before, after = (f"{size / 2**20:.1f} MiB" for size in (self.bytes_before, self.bytes_after))
        outcome = f"Wrote {self.written}" if self.written else "Dry run: nothing was written"
        lines = [f"{outcome}. {len(self.layers)} layers; {before} -> {'' if self.written else 'about '}{after}"]
        counts = Counter(layer.scheme for layer in self.layers.values())
        lines += [f"  {count} in {scheme}" for scheme, count in counts.most_common()]
        if self.written:
            by_name = {name: layer.output_error or layer.weight_error or 0 for name, layer in self.layers.items()}
            worst = max(by_name, key=by_name.__getitem__)
            lines.append(f"Error: {statistics.mean(by_name.values()):.2%} on average, {by_name[worst]:.2%} in {worst}")
        lines += [f"Resumed after {len(self.resumed)} finished blocks"] * bool(self.resumed)
        lines += [SELF_CALIBRATION] * self.could_calibrate_itself
        lines += [f"Float ({reason}){some_of(names)}" for reason, names in self.floats.items()]
        lines += [left_behind(self.left)] * bool(self.left)
        lines += [f"vLLM: {line}" for line in self.vllm.lines()] or ["vLLM: no known obstacle"]
        lines += ["Warning: the source has no tokenizer, so save one into the new folder"] * (not self.has_tokenizer)
        return "\n".join([*lines, *(f"Warning: {line}" for line in self.notices.lines())])
