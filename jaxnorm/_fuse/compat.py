"""Everything in the pass that leans on JAX's unstable interfaces.

A primitive or a call that is not known here is bound again as it was, so a change costs speed and
not correctness. The rules read the parameters of `lax`'s own primitives directly.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util

from ..primitives.ffi.library import platform_of

Jaxpr = Any  # Open or closed. From JAX 0.12 on, they are one class.
Eqn = Any
Aval = Any

_JAX = os.path.dirname(jax.__file__) + os.sep
_JAXNORM = os.path.dirname(os.path.dirname(__file__)) + os.sep

# The parameters that hold a primitive's bodies. Users' derivative rules are left out on purpose.
_BODIES = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "cond": ("branches",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}
_STOCK_RULES = {"relu": "relu", "_softmax": "softmax", "_logsumexp_impl": "logsumexp"}
_CUSTOM_CALLS = ("dot_product_attention", "ffi_call", "pallas_call")
_HEAVY = {"dot_general", "conv_general_dilated", *_BODIES} - {"jit"}


class Origin(NamedTuple):
    """Where the user wrote an equation."""

    traceback: Any
    scope: Any


def opened(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The equations and variables, and the values of the constant ones."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def origin_of(eqn: Eqn, call: Origin | None) -> Origin:
    """An inlined equation takes the line of the call: its own is that of the first trace."""
    source = eqn.source_info
    if call is None:
        return Origin(source.traceback, source.name_stack)
    return Origin(call.traceback, call.scope + source.name_stack)


def origin_inside(eqn: Eqn, origin: Origin) -> Origin:
    return origin._replace(scope=origin.scope.extend(f"jit({eqn.params.get('name')})"))


def is_differentiated(origin: Origin) -> bool:
    return any(type(s).__name__ == "Transform" and s.name == "jvp" for s in origin.scope.stack)


def has_effects(eqn: Eqn) -> bool:
    """The use of a named axis is tracked as an effect, but orders nothing."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _definition(debug_info: Any) -> tuple[str, str]:
    """A traced function's name and its `file:line`."""
    name, _, place = (debug_info.func_src_info or "").partition(" at ")
    return name, place


def op_of(eqn: Eqn) -> str:
    """The name by which the rules know an equation."""
    name, params = eqn.primitive.name, eqn.params
    if getattr(eqn.ctx, "compute_type", None):
        return "offloaded"
    if name in ("psum", "psum_invariant") and len(eqn.invars) == 1:
        positional = [isinstance(axis, int) for axis in params["axes"]]
        if params.get("axis_index_groups") or any(positional) != all(positional):
            return "other_psum"
        return "reduce_sum" if all(positional) else "psum"  # vmap leaves a sum over its axis.
    if name == "sharding_constraint" and params.get("layout") is not None:
        return "layout_constraint"
    if name == "jit" and params["name"] == "_uniform":
        place = _definition(opened(params["jaxpr"])[0].debug_info)[1]
        return "uniform" if place.startswith(_JAX) else name
    return _rule_of(params) or name if name == "custom_jvp_call" else name


def _rule_of(params: Mapping[str, Any]) -> str | None:
    """Knows JAX's and jaxnorm's derivative rules by where they are defined, not by name alone."""
    body = opened(params["call_jaxpr"])[0]
    name, place = _definition(body.debug_info)
    rule = _definition(params["jvp_jaxpr_fun"].debug_info)[1]
    if place.startswith(_JAXNORM) and rule.startswith(_JAXNORM):
        return "jaxnorm"
    wraps_another = any(eqn.primitive.name.startswith("custom_") for eqn in body.eqns)
    is_stock = place.startswith(_JAX) and rule.startswith(_JAX) and not wraps_another
    return _STOCK_RULES.get(name) if is_stock else None


def rule_body(eqn: Eqn) -> Jaxpr | None:
    """What a function with a derivative rule computes."""
    is_custom = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    return eqn.params["call_jaxpr"] if is_custom else None


def is_plain_jit(eqn: Eqn) -> bool:
    """Whether a `jit` only groups operations, and asks nothing of XLA."""
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        has_effects(eqn)
        or any(params["donated_invars"])
        or params.get("compiler_options_kvs")
        or any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any((*params["in_layouts"], *params["out_layouts"]))
        or str(params.get("inline")).endswith(("NEVER", "LATE"))
    )


def _is_heavy(eqn: Eqn) -> bool:
    return eqn.primitive.name in _HEAVY or (op_of(eqn) == "jit" and not light_body(eqn))


_is_light: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def light_body(eqn: Eqn) -> Jaxpr | None:
    """The body of a plain `jit` whose operations are all cheap."""
    if not is_plain_jit(eqn):
        return None
    body = eqn.params["jaxpr"]
    if body not in _is_light:
        _is_light[body] = not any(map(_is_heavy, opened(body)[0].eqns))
    return body if _is_light[body] else None


# JAX compiles a body once for each object, so an eager call must find the same trunk again.
_halves: weakref.WeakKeyDictionary[Jaxpr, tuple[Jaxpr, Jaxpr]] = weakref.WeakKeyDictionary()


def split_jit(eqn: Eqn) -> tuple[Eqn, Jaxpr]:
    """A plain `jit` as a call of its trunk, and a tail that holds its last heavy operation.

    The tail takes the call's arguments, and then the trunk's results.
    """
    params, body = eqn.params, eqn.params["jaxpr"]
    if body not in _halves:
        _halves[body] = _trunk_and_tail(body)
    trunk, tail = _halves[body]
    results = [*opened(trunk)[0].outvars]
    for_each_result = {
        name: params[name][:1] * len(results) for name in ("out_shardings", "out_layouts")
    }
    return eqn.replace(outvars=results, params=params | for_each_result | {"jaxpr": trunk}), tail


def _trunk_and_tail(body: Jaxpr) -> tuple[Jaxpr, Jaxpr]:
    jaxpr, constants = opened(body)
    ends = [0, *(index + 1 for index, eqn in enumerate(jaxpr.eqns) if _is_heavy(eqn))]
    before, after = jaxpr.eqns[: ends[-2]], jaxpr.eqns[ends[-2] :]
    atoms = (*(atom for eqn in after for atom in eqn.invars), *jaxpr.outvars)
    read = {atom for atom in atoms if not is_literal(atom)}
    passed = [var for eqn in before for var in eqn.outvars if var in read]
    trunk = jaxpr.replace(eqns=before, outvars=passed)
    tail = jaxpr.replace(eqns=after, invars=[*jaxpr.invars, *passed])
    return core.ClosedJaxpr(trunk, constants), core.ClosedJaxpr(tail, constants)


def donated(eqn: Eqn) -> Sequence[bool]:
    """Which arguments it deletes, outside `jit`. Empty for most primitives."""
    return eqn.params.get("donated_invars", ()) if eqn else ()


def bodies_of(op: str, eqn: Eqn) -> Iterator[Jaxpr]:
    for name in _BODIES.get(op, ()):
        held = eqn.params[name]
        yield from held if isinstance(held, tuple) else [held]


def equations_in(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """At any depth."""
    jaxpr = opened(jaxpr)[0]
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations_in(inner)


def has_custom_call(eqn: Eqn) -> bool:
    """Whether it is, or calls, a kernel that XLA cannot join with its neighbours."""
    bodies = core.jaxprs_in_params(eqn.params) if eqn else ()
    inside = (inner for body in bodies for inner in equations_in(body))
    return bool(eqn) and any(e.primitive.name.startswith(_CUSTOM_CALLS) for e in (eqn, *inside))


def settings_of(eqn: Eqn) -> contextlib.AbstractContextManager[Any]:
    """Its mesh, and its metadata for XLA."""
    return eqn.ctx.manager


@contextlib.contextmanager
def written_at(eqn: Eqn, origin: Origin) -> Iterator[None]:
    """What is bound inside takes an equation's source line, name scope and settings."""
    scope = source_info_util.current_name_stack() + origin.scope
    with source_info_util.user_context(origin.traceback, name_stack=scope), settings_of(eqn):
        yield


def bind(eqn: Eqn, args: Sequence[Any], **changed: Any) -> Any:
    """The only result, or else a list."""
    primitive = eqn.primitive
    result = primitive.bind(*args, **primitive.get_bind_params(eqn.params | changed))
    if not primitive.multiple_results:
        return result
    results = [*result]
    return results[0] if len(results) == 1 else results


def bind_with_bodies(eqn: Eqn, args: Sequence[Any], rewritten: Callable[[Jaxpr], Jaxpr]) -> Any:
    """No other parameter is touched, so policies, shardings and donations stay."""
    params = eqn.params
    if eqn.primitive.name == "shard_map":  # Only it can set up the axes that its body runs under.
        results = jax.shard_map(
            lambda *shards: tuple(evaluate(rewritten(params["jaxpr"]), shards, True)),
            axis_names=params.get("newly_manual_axes") or params["manual_axes"],
            **{name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
        )(*args)
        return results[0] if len(results) == 1 else results
    changed = {}
    for name in _BODIES[eqn.primitive.name]:
        old = params[name]
        changed[name] = tuple(map(rewritten, old)) if isinstance(old, tuple) else rewritten(old)
    return bind(eqn, args, **changed)


def trace(fn: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> Jaxpr:
    return jax.make_jaxpr(lambda *args: fn(*args))(*avals)


def retrace(old: Jaxpr, fn: Callable[..., Sequence[Any]]) -> Jaxpr:
    """`fn` as a body that can take `old`'s place."""
    avals = [var.aval for var in opened(old)[0].invars]
    new = trace(fn, avals)
    if new.consts and not opened(old)[1]:  # scan and checkpoint take no constants.
        new = trace(jax.jit(core.jaxpr_as_fun(new)), avals)
    return new if hasattr(old, "consts") else new.jaxpr


def evaluate(jaxpr: Jaxpr, args: Sequence[Any], keep_lines: bool = False) -> list[Any]:
    """Without `keep_lines`, the equations take the current source line."""
    return jax.core.eval_jaxpr(*opened(jaxpr), *args, propagate_source_info=keep_lines)


def same_type(a: Aval, b: Aval) -> bool:
    """The short form shows explicit and manual mesh axes, but no automatic ones."""
    return a.str_short() == b.str_short() and a.weak_type == b.weak_type


def manual_axes(aval: Aval) -> frozenset[Any]:
    """The axes of the `shard_map`s that a value is inside."""
    return frozenset(aval.sharding.mesh.manual_axes)


def axis_size(aval: Aval, name: Any) -> int:
    """Of a named axis, also while the `shard_map` that binds it is not being traced."""
    return aval.sharding.mesh.shape[name] if name in manual_axes(aval) else jax.lax.axis_size(name)


def default_platform() -> str:
    """As lowering rules name it."""
    default = jax.config.values["jax_default_device"]
    return platform_of(default if isinstance(default, jax.Device) else jax.devices(default)[0])
