"""Shows which of a function's calls run on kernels, and why the others do not."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ._describe import neighbors_in, source_of
from .primitives import record


class Row(NamedTuple):
    op: str
    shape: tuple[int, ...]
    dtype: np.dtype
    implementation: str
    reason: str
    source: str
    fused: str


class Explanation(tuple[Row, ...]):
    """Iterates as rows, and prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no jaxnorm calls"
        rows = (row._replace(source=os.path.basename(row.source)) for row in self)
        lines = [Row._fields, *(tuple(map(str, row)) for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lowers `fn(*args, **kwargs)` without running it, and lists its jaxnorm calls.

    Arrays and `jax.ShapeDtypeStruct`s among the arguments are traced. Everything else is passed as
    it is. A call whose results are unused is not listed, and one in a loop is listed once.

    Returns:
        Rows with the fields `op`, `shape`, `dtype`, `implementation` ("cuda", "rocm", "cpu" or
        "xla"), `reason` (why a call takes plain JAX or a transpose), `source` (the user's
        `file:line`) and `fused` (the neighbours in that kernel, such as "residual, scale, silu").
        They print as a table. Under `fuse`, each site that stays in XLA has a row too.

    Examples:
        >>> gradient = jax.grad(lambda x: jaxnorm.rms_norm(x)[0])
        >>> [row.op for row in jaxnorm.explain(gradient, jnp.ones(8))]
        ['rms_norm', 'rms_norm_backward']
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    array_types = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, array_types)}

    def program(arrays: dict[int, Any]) -> list[jax.Array]:
        args, kwargs = jax.tree.unflatten(
            tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return [
            leaf for leaf in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(leaf, jax.Array)
        ]

    with record.listening() as entries:
        lowered = jax.jit(program).lower(traced)
    listed = [*record.in_program_order(lowered.compiler_ir("stablehlo"), entries)]
    if any(entry.is_provisional for entry, _ in listed):
        lowered.compile()
    return Explanation(
        Row(e.op, e.shape, e.dtype, e.implementation, e.reason, source_of(at), neighbors_in(e))
        for e, at in listed
    )
