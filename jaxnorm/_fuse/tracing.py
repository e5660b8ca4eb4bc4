"""From a Python call to a jaxpr, and from the jaxpr's results back to the call's."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .compat import Jaxpr

Run = Callable[[Jaxpr], Sequence[Any]]  # Evaluates a jaxpr that takes no arguments.


def call_through(run: Run, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, with `run` in place of its array operations."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return _staged(run, lambda: fn(*args, **kwargs))
    if inspect.ismethod(fn):
        args, fn = (fn.__self__, *args), fn.__func__
    objects, replace = _nnx_objects(nnx, (fn, args, kwargs))
    if not objects:
        return _staged(run, lambda: fn(*args, **kwargs))

    def call(copies: list[Any]) -> Any:
        fn, args, kwargs = replace(copies)
        return fn(*args, **kwargs)

    return _staged_with_nnx(nnx, run, call, objects)


def _staged(run: Run, thunk: Callable[[], Any]) -> Any:
    """The arguments are closed over, so they may be any Python objects. So may the results."""
    leaves: list[Any] = []
    trees: list[Any] = []
    traced: list[int] = []

    def flat() -> list[Any]:
        results, tree = jax.tree.flatten(thunk())
        trees.append(tree)
        traced.extend(i for i, leaf in enumerate(results) if isinstance(leaf, jax.core.Tracer))
        leaves.extend(None if isinstance(leaf, jax.core.Tracer) else leaf for leaf in results)
        return [results[i] for i in traced]

    for i, value in zip(traced, run(jax.make_jaxpr(flat)()), strict=True):
        leaves[i] = value if isinstance(value, jax.Array) else jnp.asarray(value)  # A literal.
    return trees[0].unflatten(leaves)


def _is_object(nnx: Any, leaf: Any) -> bool:
    return isinstance(leaf, nnx.Pytree | nnx.Variable)


def _nnx_objects(nnx: Any, tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The NNX objects in a tree, and a function that puts others in their places."""
    is_object = functools.partial(_is_object, nnx)
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_object)

    def replace(objects: list[Any]) -> Any:
        others = iter(objects)
        return jax.tree.unflatten(structure, [next(others) if is_object(x) else x for x in leaves])

    return [*filter(is_object, leaves)], replace


def _reachable(nnx: Any, objects: list[Any]) -> list[Any]:
    """With the NNX objects inside them. Copies give the same order."""
    return [node for _, node in nnx.iter_graph(objects) if _is_object(nnx, node)]


@dataclasses.dataclass
class _Slot:
    """Stands for an NNX object in a result."""

    position: int | None = None  # Among those reachable from the arguments. None for a new one.


def _staged_with_nnx(
    nnx: Any, run: Run, call: Callable[[list[Any]], Any], objects: list[Any]
) -> Any:
    """NNX refuses to mutate an object of an outer trace. So `call` gets copies."""
    tag = object()
    graphdefs: dict[str, Any] = {}  # Of the "new" objects, or of "all" if those are entangled.

    def arrays_of(state: Any) -> dict[Any, list[Any]]:
        return {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(state)}

    def thunk() -> tuple[Any, Any, Any]:
        with nnx.merge_context(tag, True) as context:
            copies = context.merge(graphdef, jax.tree.map(lambda array: array, state))
        old_graphdef, old_state = nnx.split(copies)
        before = arrays_of(old_state)
        returned, replace = _nnx_objects(nnx, call(copies))
        new_graphdef, new_state = nnx.split(copies)
        positions = {id(node): i for i, node in enumerate(_reachable(nnx, copies))}
        new = [node for node in returned if id(node) not in positions]
        if new_graphdef != old_graphdef or any(id(n) in positions for n in _reachable(nnx, new)):
            with nnx.split_context(tag) as context:
                graphdefs["all"], new_state = context.split((copies, returned))
            return replace([_Slot() for _ in returned]), new_state, None
        # Only what changed is written back: the other objects may belong to an outer trace.
        changed = [
            (path, value)
            for path, value in nnx.to_flat_state(new_state)
            if [*map(id, before[path])] != [*map(id, jax.tree.leaves(value))]
        ]
        graphdefs["new"], of_new = nnx.split(new)
        result = replace([_Slot(positions.get(id(node))) for node in returned])
        return result, nnx.from_flat_state(changed), of_new

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            graphdef, state = context.split(objects)
        result, updates, of_new = _staged(run, thunk)
        if "all" in graphdefs:
            with nnx.merge_context(tag, False) as context:
                new = iter(context.merge(graphdefs["all"], updates)[1])
        else:
            nnx.update(objects, updates)
            new = iter(nnx.merge(graphdefs["new"], of_new))
    given = _reachable(nnx, objects)

    def filled(leaf: Any) -> Any:
        if not isinstance(leaf, _Slot):
            return leaf
        return next(new) if leaf.position is None else given[leaf.position]

    return jax.tree.map(filled, result)
