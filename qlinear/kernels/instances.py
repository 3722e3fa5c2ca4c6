"""The one list of compiled kernels. It drives the build, the heuristic and the tests.

setup.py runs this file on its own, so it imports nothing from the package.
"""

from typing import NamedTuple


class Instance(NamedTuple):
    family: str
    tokens: int  # per tile
    warps: tuple[int, ...]  # the counts that it may be launched with
    channels: int = 0  # per tile; 0 where every warp takes a strip of its own

    @property
    def name(self) -> str:
        return f"{self.family}_{self.channels}x{self.tokens}" if self.channels else f"{self.family}_{self.tokens}"

    @property
    def needs_hopper(self) -> bool:
        return self.family == "wgmma"

    @property
    def header(self) -> str:
        return f"{'sm90' if self.needs_hopper else 'sm80'}/{self.family}.cuh"

    def launcher(self, element: str) -> str:
        sizes = [size for size in (self.channels, self.tokens, max(self.warps)) if size]
        return f"qlinear::{self.family}::launch<qlinear::{element}, {', '.join(map(str, sizes))}>"


INSTANCES = (
    Instance("stream", channels=16, tokens=8, warps=(4, 8, 16)),
    Instance("stream", channels=32, tokens=8, warps=(4, 8, 16)),
    Instance("stream", channels=48, tokens=8, warps=(4, 8, 16)),
    Instance("stream", channels=48, tokens=16, warps=(4, 8)),
    Instance("stream", channels=64, tokens=8, warps=(4, 8, 16)),
    Instance("stream", channels=16, tokens=16, warps=(4, 8, 16)),
    Instance("stream", channels=32, tokens=16, warps=(4, 8, 16)),
    Instance("stream", channels=64, tokens=16, warps=(4, 8)),
    Instance("stream", channels=32, tokens=32, warps=(4, 8)),
    Instance("wgmma", tokens=8, warps=(4, 8, 12, 16)),
    Instance("wgmma", tokens=16, warps=(4, 8, 12, 16)),
    Instance("wgmma", tokens=32, warps=(4, 8, 12, 16)),
    Instance("wgmma", tokens=64, warps=(4, 8, 12, 16)),
    Instance("wgmma", tokens=96, warps=(4, 8, 12)),
    Instance("wgmma", tokens=128, warps=(4, 8, 12)),
    Instance("wgmma", tokens=192, warps=(8,)),
    Instance("wgmma", tokens=256, warps=(8,)),
)
