"""The vector unit that Numba compiles for. `NUMBA_CPU_FEATURES` overrides the host's, as it does for Numba."""

from typing import NamedTuple

from numba.core import config
from numba.core.codegen import get_host_cpu_features


class VectorUnit(NamedTuple):
    name: str
    lanes: int  # of float32
    # Tile heights by width in vectors, so that sums, one row of weights and a broadcast fit the registers.
    tile_rows: tuple[int, ...]
    # The same for folded tiles, whose last vector is at most half full.
    folded_rows: tuple[int, ...]
    # For thin layers, where a row is one channel: tile widths by height.
    thin_columns: tuple[int, ...]


AVX512 = VectorUnit("avx512", 16, (12, 12, 8, 6), (12, 8, 5), (8, 8, 6, 6, 4, 4))
AVX2 = VectorUnit("avx2", 8, (12, 6), (12, 4), (8, 6, 4))
NEON = VectorUnit("neon", 4, (12, 12, 7, 5), (12, 7), (8, 8, 6, 6, 4, 4))
BASIC = VectorUnit("basic", 4, (12, 6), (12,), (8, 5, 3))


def unit_for(features: str) -> VectorUnit:
    present = features.split(",")
    if "+avx512f" in present:
        return AVX512
    if "+avx" in present:
        return AVX2
    # LLVM lists no features for some Arm hosts, and every 64-bit Arm processor has NEON.
    return BASIC if "+sse2" in present else NEON


UNIT = unit_for(get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES)
LANES = UNIT.lanes
