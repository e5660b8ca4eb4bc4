"""One way to build, call and save a layer of any framework, stock or ours."""

import contextlib
import importlib
import io
import pickle

import jax
import jax.numpy as jnp
import pytest

FRAMEWORKS = ("linen", "nnx", "haiku", "equinox")
_STOCK_MODULES = {
    "linen": "flax.linen",
    "nnx": "flax.nnx",
    "haiku": "haiku",
    "equinox": "equinox.nn",
}


def modules_of(framework):
    """The stock module and ours. Skips the test if the framework is missing or lags behind jax."""
    stock = pytest.importorskip(_STOCK_MODULES[framework], exc_type=ImportError)
    return stock, importlib.import_module(f"jaxnorm.layers.{framework}")


@pytest.fixture
def native(monkeypatch):
    """Layers have no `implementation` keyword. With this, a call that finds no kernel fails."""
    monkeypatch.setenv("JAXNORM_IMPLEMENTATION", "native")


@contextlib.contextmanager
def default_promotion():
    """The stock layers need it. Ours run under the suite's strict settings."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class _Driver:
    """`variables` are `(parameters, state)`, and `apply` returns the result and the new state."""

    def __init__(self, layer_class, options, axis_name=None):
        self.layer_class, self.options, self.axis_name = layer_class, options, axis_name

    def apply(self, parameters, state, x, **call):
        def one(x):
            return self._apply(parameters, state, x, **call)

        if self.axis_name is None:
            return one(x)
        return jax.vmap(one, axis_name=self.axis_name, out_axes=(0, None))(x)

    def init(self, x, **call):
        if self.axis_name is None:
            return self._init(x, **call)
        return jax.vmap(lambda x: self._init(x, **call), axis_name=self.axis_name, out_axes=None)(x)


class Linen(_Driver):
    def _model(self):
        from flax import linen as nn

        class Parent(nn.Module):  # It names the layer.
            @nn.compact
            def __call__(_, x, **call):
                return self.layer_class(**self.options)(x, **call)

        return Parent()

    def _init(self, x, **call):
        variables = self._model().init(jax.random.key(0), x, **call)
        return variables.pop("params", {}), variables

    def _apply(self, parameters, state, x, **call):
        return self._model().apply({"params": parameters, **state}, x, **call, mutable=[*state])

    def save(self, variables):
        from flax import serialization

        return serialization.to_bytes(variables)

    def load(self, saved, like):
        from flax import serialization

        return serialization.from_bytes(like, saved)


class Nnx(Linen):
    def _init(self, x, **call):
        from flax import nnx

        layer = self.layer_class(**self.options, rngs=nnx.Rngs(0))
        self.graph, *self.states = nnx.split(layer, nnx.Param, ...)
        return tuple(map(nnx.to_pure_dict, self.states))

    def _apply(self, parameters, state, x, **call):
        from flax import nnx

        states = jax.tree.map(lambda leaf: leaf, self.states)
        for boxed, pure in zip(states, (parameters, state), strict=True):
            nnx.replace_by_pure_dict(boxed, jax.tree.map(jnp.asarray, pure))
        layer = nnx.merge(self.graph, *states, copy=True)
        return layer(x, **call), nnx.to_pure_dict(nnx.state(layer, nnx.Not(nnx.Param)))


class Haiku(_Driver):
    def _model(self, call):
        import haiku as hk

        return hk.transform_with_state(lambda x: self.layer_class(**self.options)(x, **call))

    def _init(self, x, **call):
        training = {"is_training": True} if "is_training" in call else {}
        return self._model(call | training).init(jax.random.key(0), x)

    def _apply(self, parameters, state, x, **call):
        return self._model(call).apply(parameters, state, None, x)

    def save(self, variables):
        return pickle.dumps(variables)

    def load(self, saved, like):
        return pickle.loads(saved)


class Equinox(_Driver):
    """The classes are part of the tree's structure, so the variables are lists of leaves."""

    def __init__(self, layer_class, options, axis_name=None):
        super().__init__(layer_class, options, "batch")

    def _init(self, x, **call):
        import equinox as eqx

        layer, state = eqx.nn.make_with_state(self.layer_class)(**self.options)
        arrays, self.rest = eqx.partition(layer, eqx.is_array)
        self.trees = jax.tree.structure(arrays), jax.tree.structure(state)
        return jax.tree.leaves(arrays), jax.tree.leaves(state)

    def _join(self, parameters, state):
        import equinox as eqx

        layer = eqx.combine(self.trees[0].unflatten(parameters), self.rest)
        return layer, self.trees[1].unflatten(state)

    def _apply(self, parameters, state, x, **call):
        layer, state = self._join(parameters, state)
        y, state = layer(x, state, **call)
        return y, jax.tree.leaves(state)

    def save(self, variables):
        import equinox as eqx

        file = io.BytesIO()
        eqx.tree_serialise_leaves(file, self._join(*jax.tree.map(jnp.asarray, variables)))
        return file.getvalue()

    def load(self, saved, like):
        import equinox as eqx

        loaded = eqx.tree_deserialise_leaves(io.BytesIO(saved), self._join(*like))
        return tuple(jax.tree.leaves(eqx.filter(part, eqx.is_array)) for part in loaded)


DRIVERS = dict(zip(FRAMEWORKS, (Linen, Nnx, Haiku, Equinox), strict=True))


def drop(framework, module, x, rate, key, **options):
    if framework == "linen":
        return module.Dropout(rate, **options).apply({}, x, False, key)
    if framework == "nnx":
        return module.Dropout(rate, **options)(x, rngs=key)
    if framework == "haiku":
        return module.dropout(key, rate, x, **options)
    return module.Dropout(rate)(x, key=key)
