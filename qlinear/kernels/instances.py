"""The one list of compiled kernels. It drives the build, the heuristic and the tests."""

from typing import NamedTuple

from qlinear.number_types import Number

# The names of csrc/common/codes.cuh and fp4.cuh, and what they store.
TILED, PLAIN = True, False
CODES = {
    "Int4": (Number.INT4, TILED),
    "Int8": (Number.INT8, TILED),
    "Mxfp4": (Number.MXFP4, TILED),
    "Nvfp4": (Number.NVFP4, TILED),
    "PlainInt8": (Number.INT8, PLAIN),
    "PlainE4m3": (Number.E4M3, PLAIN),
}


class Instance(NamedTuple):
    family: str  # a key of families.FAMILIES
    codes: str
    channels: int  # per tile; 0 where every warp takes a strip of its own
    tokens: int  # per tile, at the most warps
    warps: tuple[int, ...]  # the counts that it may be launched with

    @property
    def name(self) -> str:
        return f"{self.family}_{self.channels}x{self.tokens}" if self.channels else f"{self.family}_{self.tokens}"


def _family(family: str, codes: str, *sizes: tuple[int, int, tuple[int, ...]]) -> list[Instance]:
    return [Instance(family, name, *size) for name in codes.split() for size in sizes]


_8, _12 = (4, 8), (4, 8, 12)  # up to this many warps
_ANY = (4, 8, 12, 16)
_4_BITS = "Int4 Mxfp4 Nvfp4"
_NARROW = (64, 16, (4,)), (64, 32, (4,)), (64, 64, (4,)), (128, 64, (4,))

# fmt: off
INSTANCES = (
    *_family("stream", _4_BITS, (16, 8, _ANY), (32, 8, _ANY), (48, 8, _ANY), (64, 8, _ANY)),
    *_family("stream", _4_BITS, (16, 16, _ANY), (32, 16, _ANY), (48, 16, (8,)), (32, 32, (8,))),
    *_family("stream", "Int8 PlainInt8 PlainE4m3", (16, 8, _ANY), (32, 8, _ANY), (32, 16, _8), (32, 32, (8,))),
    *_family("stream8", "Int4", (16, 8, _ANY), (32, 8, _ANY), (48, 8, _ANY), (16, 16, _ANY), (32, 16, _ANY)),
    *_family("stream8", "Int4", (48, 16, (8, 12)), (32, 32, (8, 12))),
    *_family("gathered", "Int4", (16, 2, _ANY), (32, 2, _ANY), (48, 2, _ANY)),
    *_family("fused", "Int4 PlainInt8 PlainE4m3", (16, 1, _ANY), (32, 1, _ANY)),
    *_family("fused", "Int4 PlainE4m3", (48, 1, _ANY)),
    *_family("fused", "PlainE4m3", (32, 8, _ANY), (48, 8, _ANY)),
    *_family("mma16", f"{_4_BITS} Int8", *_NARROW, (192, 64, (4,)), (128, 128, (4,))),
    *_family("mma16", f"{_4_BITS} Int8", (256, 32, (8,)), (256, 64, (8,)), (256, 128, (8,))),
    *_family("widened", "PlainE4m3", *_NARROW, (256, 96, (8,))),
    *_family("mma8", "Int4", *_NARROW, (128, 96, (4,))),
    *_family("mma8", "PlainInt8 PlainE4m3", *_NARROW, (128, 128, (4,))),
    *_family("wgmma16", _4_BITS, (0, 8, _ANY), (0, 16, _ANY), (0, 32, _ANY), (0, 64, _ANY)),
    *_family("wgmma16", _4_BITS, (0, 96, _12), (0, 128, _12), (0, 192, (8,)), (0, 256, (8,))),
    *_family("wgmma16", "Int8", (0, 16, _ANY), (0, 32, _ANY), (0, 64, _ANY), (0, 128, _8), (0, 256, (8,))),
    *_family("wgmma8", "Int4", (0, 8, _ANY), (0, 16, _ANY), (0, 32, _ANY), (0, 64, _12)),
    *_family("wgmma8", "Int4", (0, 128, _8), (0, 192, (8,)), (0, 256, (8,))),
    *_family("swapped", "PlainInt8 PlainE4m3", (0, 8, _ANY), (0, 16, _ANY), (0, 32, _ANY), (0, 64, _12)),
    *_family("unswapped", "PlainInt8 PlainE4m3", (32, 128, _8), (64, 128, _8), (96, 128, _8), (128, 128, _8)),
    *_family("unswapped", "PlainInt8 PlainE4m3", (96, 256, (8,)), (128, 256, (8,)), (192, 128, (8,))),
)
# fmt: on
