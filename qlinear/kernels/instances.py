"""The one list of compiled kernels. It drives the build, the heuristic and the tests.

setup.py runs this file on its own, so it imports nothing from the package.
"""

from typing import NamedTuple

HEADERS = {
    "stream": "sm80/stream.cuh",
    "fused": "sm80/stream.cuh",
    "wgmma16": "sm90/wgmma16.cuh",
    "wgmma8": "sm90/wgmma8.cuh",
    "swapped": "sm90/scaled.cuh",
    "unswapped": "sm90/scaled.cuh",
}
# The names of csrc/common/codes.cuh, and what they store: (type, whether tiled).
CODES = {"Int4": ("kInt4", True), "Int8": ("kInt8", True), "PlainInt8": ("kInt8", False), "PlainE4m3": ("kE4m3", False)}


class Instance(NamedTuple):
    family: str  # a function of its header, which takes the sizes below as template arguments
    codes: str
    channels: int  # per tile; 0 where every warp takes a strip of its own
    tokens: int  # per tile, at the most warps
    warps: tuple[int, ...]  # the counts that it may be launched with

    @property
    def name(self) -> str:
        return f"{self.family}_{self.channels}x{self.tokens}" if self.channels else f"{self.family}_{self.tokens}"

    @property
    def streams(self) -> bool:
        return self.family in ("stream", "fused")

    @property
    def x_bytes(self) -> int:
        """Of one token and step."""
        return 256 if self.streams or self.family == "wgmma16" else 128

    @property
    def has_outbox(self) -> bool:
        """Whether a launch of eight warps that does not split K writes y through csrc/sm90/outbox.cuh."""
        fits = {"unswapped": self.channels >= 96, "wgmma8": self.tokens > 128, "wgmma16": self.tokens == 192}
        return fits.get(self.family, False)

    @property
    def outputs(self) -> dict[str, str]:
        """C++ types, and their DType. Only scaled_mm writes float32."""
        halves = {"bf16": "kBFloat16", "fp16": "kFloat16"}
        return halves | {"float": "kFloat32"} if self.codes == "PlainE4m3" and not self.streams else halves

    def registration(self, output: str) -> str:
        """The C++ statement that compiles this instance for one output type, and registers it."""
        stored, tiled = CODES[self.codes]
        signature = f"{{DType::{stored}, {str(tiled).lower()}, DType::{self.outputs[output]}}}"
        sizes = ", ".join(str(size) for size in (self.channels, self.tokens, max(self.warps)) if size)
        entry = f"{'stream' if self.streams else 'hopper'}::{self.family}<{output}, {self.codes}, {sizes}>()"
        return f'static const Registration {self.name}_{self.codes}_{output}("{self.name}", {signature}, {entry});'


def _family(family: str, codes: str, *sizes: tuple[int, int, tuple[int, ...]]) -> list[Instance]:
    return [Instance(family, name, *size) for name in codes.split() for size in sizes]


_8, _12, _16 = (4, 8), (4, 8, 12), (4, 8, 16)  # up to this many warps
_ANY = (4, 8, 12, 16)

# fmt: off
INSTANCES = (
    *_family("stream", "Int4", (16, 8, _ANY), (32, 8, _ANY), (48, 8, _ANY), (64, 8, _8)),
    *_family("stream", "Int4", (16, 16, _ANY), (32, 16, _ANY), (48, 16, _8), (32, 32, _8)),
    *_family("stream", "Int8 PlainInt8 PlainE4m3", (16, 8, _ANY), (32, 8, _ANY), (32, 16, _8), (32, 32, _8)),
    *_family("fused", "Int4 PlainInt8 PlainE4m3", (16, 4, _16)),
    *_family("wgmma16", "Int4", (0, 8, _ANY), (0, 16, _ANY), (0, 32, _ANY), (0, 64, _ANY)),
    *_family("wgmma16", "Int4", (0, 96, _12), (0, 128, _12), (0, 192, (8,)), (0, 256, (8,))),
    *_family("wgmma16", "Int8", (0, 16, _ANY), (0, 32, _ANY), (0, 64, _ANY), (0, 128, _8), (0, 256, (8,))),
    *_family("wgmma8", "Int4", (0, 8, _ANY), (0, 16, _ANY), (0, 32, _ANY), (0, 64, _12)),
    *_family("wgmma8", "Int4", (0, 128, _8), (0, 192, (8,)), (0, 256, (8,))),
    *_family("swapped", "PlainInt8 PlainE4m3", (0, 8, _ANY), (0, 16, _ANY), (0, 32, _ANY), (0, 64, _12)),
    *_family("unswapped", "PlainInt8 PlainE4m3", (32, 128, _8), (64, 128, _8), (96, 128, _8), (128, 128, _8)),
    *_family("unswapped", "PlainInt8 PlainE4m3", (96, 256, (8,)), (128, 256, (8,)), (192, 128, (8,))),
)
# fmt: on
