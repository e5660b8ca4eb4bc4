"""The benchmarks' models at tiny sizes, laid out on meshes as large jobs lay them out."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

whole_models = pytest.importorskip("benchmarks.whole_models", exc_type=ImportError)

NAMES = whole_models.NAMES


def tiny(name):
    """The loss, and its arguments with a batch of eight."""
    module, inputs = whole_models.SIZES["tiny"](np.float32)[name]
    leading = (16, 16) if name == "pairformer" else (8,)
    inputs = [spec._replace(shape=(*leading, *spec.shape[len(leading) :])) for spec in inputs]
    loss, init = whole_models.from_module(module, inputs, np.float32)
    params, stats, _, data = jax.eval_shape(init, jax.random.key(0))
    rng = np.random.default_rng(0)

    def filled(leaf):
        is_float = leaf.dtype == np.float32
        values = rng.normal(0, 0.3, leaf.shape) if is_float else rng.integers(0, 96, leaf.shape)
        return values.astype(leaf.dtype)

    params, stats, data = jax.tree.map(filled, (params, stats, data))
    return loss, (params, stats, np.uint32([0, 1]), data)


def _spec(layout, mesh, path, shape):
    names = [None] * len(shape)
    if layout == "fsdp":
        names[np.argmax(shape)] = "data"
    if layout == "fsdp_by_feature":  # XLA spreads this one to the activations' rows.
        names[-1] = "data"
    if layout == "tensor":
        is_table = "embedding" in jax.tree_util.keystr(path)
        names = [*names, *(("model", "data") if is_table else ("data", "model"))][-len(shape) :]
    pairs = zip(names, shape, strict=True)
    return P(*(name if name and size % mesh.shape[name] == 0 else None for name, size in pairs))


def laid_out(layout, args):
    """On all the CPU's devices, also across processes."""
    devices, ways = jax.devices("cpu"), 2 if layout == "tensor" else 1
    shape, kinds = (len(devices) // ways, ways), (AxisType.Auto,) * 2
    mesh = jax.make_mesh(shape, ("data", "model"), kinds, devices=devices)

    def put(array, spec):
        sharding = NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    params, stats, key, data = args
    params = jax.tree.map_with_path(
        lambda path, array: put(array, _spec(layout, mesh, path, array.shape)), params
    )
    stats, key = jax.tree.map(lambda array: put(array, P()), (stats, key))
    return mesh, (params, stats, key, [put(array, P("data")) for array in data])


def losses(loss, args, count=3):
    """Of steps of gradient descent."""

    @jax.jit
    def step(params, *rest):
        (value, _), gradients = jax.value_and_grad(loss, has_aux=True)(params, *rest)
        return value, jax.tree.map(lambda p, g: p - 0.05 * g, params, gradients)

    (params, *rest), values = args, []
    for _ in range(count):
        value, params = step(params, *rest)
        values.append(float(value))
    return values
