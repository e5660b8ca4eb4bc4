"""Prints what the examples measure, with stock layers and with jaxnorm."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxnorm

# A GPU's usual matrix products keep three digits, which would hide the differences of interest.
jax.config.update("jax_default_matmul_precision", "highest")


def show_pair(label: str, stock: Any, ours: Any) -> None:
    print(f"{label}: stock {stock:.6g}, jaxnorm {ours:.6g}")


def show_difference(label: str, stock: Any, ours: Any) -> None:
    """The largest difference between two trees of arrays, relative to the largest stock value."""
    pairs = [*zip(jax.tree.leaves(stock), jax.tree.leaves(ours), strict=True)]
    difference = np.max([np.abs(a - b).max() for a, b in pairs])
    print(f"{label}: differ by {difference / np.max([np.abs(a).max() for a, _ in pairs]):.1e}")


def show_calls(label: str, function: Callable[..., Any], *args: Any) -> None:
    calls = collections.Counter(
        (row.op, row.implementation) for row in jaxnorm.explain(function, *args)
    )
    print(f"{label}:")
    for (op, implementation), count in calls.items():
        print(f"  {count} x {op} on {implementation}")
