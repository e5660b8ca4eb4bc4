"""The package's layers, and what exports rely on in Python."""

import pkgutil
import re

import jax
import jax.numpy as jnp
from harness import ROOT, each

import jaxnorm
from jaxnorm._ops.activation import ACTIVATION_NUMBERS, ACTIVATIONS
from jaxnorm._ops.norm.quantization import ROUNDING_NUMBERS, ROUNDINGS
from jaxnorm.primitives.ffi import custom_call


def test_the_machinery_imports_no_operation():
    sources = [*(ROOT / "jaxnorm" / "primitives").rglob("*.py")]
    assert sources
    for source in sources:
        assert not re.search(r"^ *(from|import) .*\b_ops\b", source.read_text("utf-8"), re.M), (
            source
        )


def test_no_public_name_hides_a_module():
    modules = {module.name for module in pkgutil.iter_modules([str(ROOT / "jaxnorm")])}
    assert "stats" in modules
    assert not modules & {*jaxnorm.__all__}


def test_the_enumerations_keep_their_numbers():
    names = (None, "relu", "silu", "gelu", "gelu_exact", "sigmoid", "squared_relu")
    assert [ACTIVATION_NUMBERS[name] for name in names] == [*range(7)]
    assert [ROUNDING_NUMBERS[name] for name in ("even", "away")] == [0, 1]
    assert (ACTIVATION_NUMBERS.keys(), ROUNDING_NUMBERS.keys()) == (
        ACTIVATIONS.keys(),
        ROUNDINGS.keys(),
    )


X, INT8 = jnp.ones((4, 8)), jaxnorm.Quantize(jnp.int8)
VERSIONS = {
    "nothing new": ({}, "layer_norm_forward_v1"),
    "an operand": ({"bias": X[0]}, "layer_norm_forward_v2"),
    "a result": ({"return_stats": True}, "layer_norm_forward_v3"),
    "an attribute": ({"quantize": INT8}, "layer_norm_forward_v4"),
    "several": ({"bias": X[0], "return_stats": True}, "layer_norm_forward_v3"),
    "on columns": ({"bias": X[:, 0], "axis": 0}, "inner_layer_norm_forward_v2"),
}


@each("use", VERSIONS)
def test_a_call_names_the_lowest_version_that_has_what_it_uses(use, monkeypatch):
    monkeypatch.setattr(custom_call, "FIRST_VERSION", {"bias": 2, "var": 3, "rounding": 4})
    keywords, target = VERSIONS[use]
    # An epsilon of its own keeps the other tests' cached programs apart from this one.
    norm = jax.jit(
        lambda x: jaxnorm.layer_norm(x, epsilon=0.4321, implementation="native", **keywords)
    )
    assert re.findall(r"custom_call @jaxnorm_(\w+)", norm.lower(X).as_text()) == [target]
