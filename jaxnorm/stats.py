"""The statistics that the norms return."""

from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike


class Stats(NamedTuple):
    """Statistics in float32, or in float64 for float64 input. They are differentiable.

    Attributes:
        mean: None for RMS norm.
        var: The biased variance. For RMS norm, the mean square.
        size: How many values each entry covers.
    """

    mean: Array | None
    var: Array
    size: ArrayLike | None = None
