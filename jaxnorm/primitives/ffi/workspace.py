"""The scratch memory of a custom call, counted in values of the type of its arithmetic.

These formulas are frozen. An export holds the size that it was given, so every later kernel must
fit its plans into that size, on every device. For the same reason they depend on shapes alone.
"""

import math

import jax
from jax.core import max_dim, min_dim

from ..call import Shape

# As in common/row_workspace.h.
_NARROWEST_TILE, _NARROWEST_TILE_BYTES = 2048, 16384
_MAX_SUMMARIES, _ROW_SUMMARY_SIZE = 2, 8
# Room for the partial sums of one parameter's gradient: a row for each block of a large GPU.
_PARTIAL_SUM_VALUES = 7 << 18

# As in common/column_layout.h.
_CHANNEL_SUMMARY_SIZE, _NARROWEST_ROW_SUM = 5, 32
_PART_VALUES = 256  # A channel is reduced in parts of this length, unless the problem is small.
# What every column engine's plans allow.
_SHORTEST_PLANE, _SLAB_COLUMNS = 32, 256


def for_rows(shape: Shape, *, walk_axis: int, sums: int, input_bytes: int) -> int:
    """`sums` counts the parameters' gradients, and `input_bytes` one element of each full input."""
    rows, width, steps = math.prod(shape[:-1]), shape[-1], shape[walk_axis]
    size, tile = 0, min(_NARROWEST_TILE, _NARROWEST_TILE_BYTES // input_bytes)
    if jax.export.is_symbolic_dim(width) or width + 7 > tile:
        size += rows * (width // tile + 2 + _MAX_SUMMARIES) * _ROW_SUMMARY_SIZE
    if sums and steps != 1:
        part = math.prod(shape[:walk_axis]) * math.prod(shape[walk_axis + 1 :])
        # A partial sum covers at most 256 rows, for accuracy, and at least 4 unless rows are few.
        worthwhile = max_dim(min_dim(steps, 64), steps // 4)
        room = _PARTIAL_SUM_VALUES * 2 // max(sums, 2)
        parts = min_dim(worthwhile, max_dim(room // part, steps // 256 + 1))
        size += 0 if parts == 1 else sums * part * parts
    return size


def _fits_one_slab(shape: Shape) -> bool:
    """Whether a group is so small that every plan reduces it at once, with no partial results."""
    _, before, _, members, after = shape
    if any(map(jax.export.is_symbolic_dim, (before, members, after))):
        return False
    if before * after > _PART_VALUES:
        return False
    planar = before == 1 and after >= _SHORTEST_PLANE
    columns = members if planar else math.lcm(members, 8) * after  # In whole vectors.
    return members == 1 or members * after <= 32 or columns <= _SLAB_COLUMNS


def for_columns(shape: Shape, *, row_sums: int) -> int:
    """`row_sums` counts the gradients of parameters that vary along the reduced axis."""
    outer, before, groups, members, after = shape
    channels, values, size = outer * groups * members, before * after, 0
    if jax.export.is_symbolic_dim(groups) or groups > _NARROWEST_ROW_SUM:
        size += row_sums * outer * before * (groups // _NARROWEST_ROW_SUM + 1)
    if not _fits_one_slab(shape):
        parts = max_dim((values - 1) // _PART_VALUES + 1, min_dim(values // 16, 2**17 // channels))
        size += channels * _CHANNEL_SUMMARY_SIZE * (parts + 1)
    return size
