"""What a rule is given, and what it gives back."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import jax.numpy as jnp
from jax import Array, lax

from .._ops.cross_entropy.reference import LossOptions
from .constants import KnownArrays
from .node import F32, Node, encloses
from .spans import axes_of
from .views import View


class Options(NamedTuple):
    dropout: bool
    implementation: Any
    platform: str
    shares_keys: bool = False  # Whether the code around a body also uses a key that it passes in.


@dataclasses.dataclass(frozen=True)
class Reader:
    """Gives a `build` the values of its operands."""

    values: Mapping[Node, Any]
    implementation: Any

    @overload
    def __call__(self, v: View, like: Node) -> Array: ...
    @overload
    def __call__(self, v: View | None, like: Node) -> Array | None: ...
    def __call__(self, v: View | None, like: Node) -> Array | None:
        """A view at the rank of `like`, never expanded."""
        if v is None:
            return None
        if v.const is not None:
            return jnp.full((1,) * len(like.shape), v.const, v.dtype)
        axes = axes_of(v.span, like.shape)
        shape = [size if axis in axes else 1 for axis, size in enumerate(like.aval.shape)]
        return conformed(self.values[v.held], v.dtype, shape)

    def parameter(self, v: View, like: Node) -> Array:
        """The same, not yet cast down from float32. Each cast, and its gradient, is a launch."""
        return self(v._replace(dtype=F32) if v.held.dtype == F32 and not v.is_full else v, like)


def conformed(value: Any, dtype: Any, shape: Sequence[Any]) -> Array:
    value = value if value.dtype == dtype else lax.convert_element_type(value, dtype)
    return value if value.shape == tuple(shape) else lax.reshape(value, shape)


def nodes_of(*views: View | None) -> list[Node]:
    return [v.held for v in views if v is not None and v.const is None]


@dataclasses.dataclass(eq=False, kw_only=True)
class Site:
    """A computation that one call of jaxnorm can replace."""

    op: str  # The function's name.
    anchor: Node  # The call takes its source line and name scope.
    x: View  # The main input.
    width: int = 0  # The number of values that are reduced together.
    plane: int = 1  # A group norm's values behind its channel axis.
    operands: list[Node]  # All that `build` reads, the main one first.
    results: list[Node]  # The main one first.
    # Values that the kernel has anyway, such as a mean. Any of them may be left as it is written.
    extras: list[Node] = dataclasses.field(default_factory=list)
    # An operand that `build` also gives back. Later code reads that, and so passes its cotangent.
    skip: Node | None = None
    build: Callable[[Reader], Mapping[Node, Array]]  # Types and shapes are conformed afterwards.
    draws_mask: bool = False
    has_collective: bool = False
    why_unsupported: str = ""  # If no kernel takes it. `explain` still lists it.
    why_slow: str = ""  # If the rule knows that XLA is faster here.
    simpler: "Site | None" = None  # What to try if this one is refused.
    is_listed: bool = True  # Whether `explain` shows it when it is refused.


class Dropout(NamedTuple):
    """A dropout that a neighbouring kernel can take in."""

    result: Node
    x: View
    key: Node
    rate: float
    is_raw: bool = False  # Whether the key is a kernel's operand: its words, with more axes.

    def keywords(self, read: Reader) -> dict[str, Any]:
        key = read.values[self.key]
        return {"rate": self.rate, "key": key.ravel() if self.is_raw else key}


class RmsNorm(NamedTuple):
    """An RMS norm of the last axis, with at most a scale. A neighbour can take it in."""

    result: Node
    x: View
    like: Node  # It has the shape.
    epsilon: float
    parameters: list[Node]  # All that `scale` reads.
    scale: Callable[[Reader], tuple[Array | None, float]]  # With its offset.


class Terms(NamedTuple):
    """What a kernel gives for each token."""

    loss: Array
    logsumexp: Array


class TokenLoss(NamedTuple):
    """A cross-entropy with integer labels. A projection before it can take it in."""

    anchor: Node
    logits: View  # Before the cap.
    like: Node  # It has their shape.
    options: LossOptions
    operands: list[Node]  # All that the two functions read.
    labels: Callable[[Reader], Array]  # One that is out of range stands for zeros.
    # The program's values. They are affine in the terms, and the second have no derivative.
    finish: Callable[[Reader, Terms, Terms], dict[Node, Array]]
    losses: list[Node]
    logsumexps: list[Node]
    site: Site | None  # None for a call of jaxnorm.


class Search:
    """What the rules have found in one graph so far."""

    def __init__(self, options: Options, outputs: Sequence[Node]) -> None:
        self.options, self.outputs = options, outputs
        self.sites: dict[Node, Site] = {}  # By each node that they compute.
        self.taken: set[Node] = set()  # Those nodes, and the neighbours on the way to them.
        self.dropouts: dict[Node, Dropout] = {}  # By result, until a neighbour takes them.
        self.rms_norms: dict[Node, RmsNorm] = {}  # By result.
        self.rms_norms_of: dict[Node, RmsNorm] = {}  # The same, by input.
        self.losses: dict[Node, Site] = {}  # By logits.
        self.token_losses: list[TokenLoss] = []
        self.known = KnownArrays()
        self.masks: dict[Hashable, tuple[bool, bool]] = {}  # What softmax found out about those.

    def add(self, site: Site) -> None:
        self.sites |= dict.fromkeys(site.results, site)
        for node in site.extras:
            self.sites.setdefault(node, site)
        self.taken.update(site.results, site.extras)

    def is_free(self, v: View, root: Node) -> bool:
        """Whether the site that ends in `root` may compute `v` itself, and never write it."""
        return v.node not in self.taken and not v.is_named and encloses(root, v.node)

    def rms_norm_in(self, v: View, root: Node) -> RmsNorm | None:
        """The norm whose result is `v`, if the site that ends in `root` may compute that itself."""
        found = self.rms_norms.get(v.node)
        return found if found and v.is_full and not v.is_named and encloses(root, v.node) else None
