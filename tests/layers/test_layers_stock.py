"""A layer means what the stock code means: its flags, its options and its errors."""

import importlib.util
import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import DRIVERS, FRAMEWORKS, default_promotion, drop, modules_of, native  # noqa: F401
from harness import assert_trees_close, each, normal
from layer_cases import USUAL, equinox_case, flax_case, haiku_case

import jaxnorm
from jaxnorm import _accelerate

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture(autouse=True)
def _stock_layers_can_run():
    with default_promotion():
        yield


def reasons(function, *args):
    return [row.reason for row in jaxnorm.explain(function, *args)]


@each(
    ("name", "options"),
    [
        ("RMSNorm", {"shape": 6, "use_weight": False, "use_bias": False}),
        ("LayerNorm", {"shape": 6, "use_weight": False}),
        ("LayerNorm", {"shape": 6, "use_bias": False}),
        ("GroupNorm", {"groups": 2, "channelwise_affine": False}),
        (
            "BatchNorm",
            {"input_size": 6, "axis_name": "batch", "channelwise_affine": False, "mode": "batch"},
        ),
    ],
)
def test_equinox_obeys_its_flags_whichever_fields_are_set(kernels, name, options):
    (nn, _), x = modules_of("equinox"), normal((4, 6))

    class OwnParameters(getattr(nn, name)):
        gain: float

        def __init__(self, **options):
            super().__init__(**options)
            self.weight, self.bias, self.gain = jnp.full(6, 0.25), jnp.full(6, 3.0), 2.0

    driver = DRIVERS["equinox"](OwnParameters, options)

    def run(x):
        return driver.apply(*driver.init(x), x)

    want = jax.jit(run)(x)
    with jaxnorm.accelerate():
        assert_trees_close(kernels.run(run, x), want, 1e-5)


def _newer_adapter(monkeypatch, framework, name, edits):
    """Our module, imported beside a framework in whose source these edits were made."""
    stock, ours = modules_of(framework)
    source = inspect.getsource(getattr(stock, name))
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new, 1)
    namespace = dict(vars(sys.modules[getattr(stock, name).__module__]))
    exec(source, namespace)
    monkeypatch.setattr(stock, name, namespace[name])
    adapter = importlib.util.module_from_spec(ours.__spec__)
    ours.__spec__.loader.exec_module(adapter)
    switches = [_accelerate._Switch(p) for p in adapter._PATCHES if p.name.startswith(name)]
    monkeypatch.setattr(
        _accelerate, "_switches_of", lambda each: switches if each == framework else []
    )
    return getattr(stock, name), getattr(adapter, name)


_NEW_OPTIONS = {
    "linen": {
        "  epsilon: float =": "  gain: float = 1.0\n  epsilon: float =",
        "return _normalize": "return self.gain * _normalize",
    },
    "nnx": {
        "    *,\n": "    *, gain=1.0,\n",
        "self.epsilon = epsilon": "self.epsilon, self.kept = epsilon, gain",
        "return _normalize": "return self.kept * _normalize",
    },
    "haiku": {
        "      *,\n": "      *, gain=1.0,\n",
        "self.eps = eps": "self.eps, self.gain = eps, gain",
        "return inputs": "return self.gain * inputs",
    },
    "equinox": {
        "    eps: float = field": "    gain: float\n    eps: float = field",
        "dtype=None,": "dtype=None, gain=1.0,",
        "self.eps = eps": "self.eps, self.gain = eps, gain",
        "out = inv_rms": "out = self.gain * inv_rms",
    },
}


def _check_runs_stock_code_with_gain(case, classes, options, call):
    x = case.input()
    want = 3 * x / np.sqrt(np.mean(np.square(x), -1, keepdims=True))

    def check(layer_class):
        driver = DRIVERS[case.framework](layer_class, case.options | options)

        def run(x):
            return driver.apply(*driver.init(x, **call), x, **call)[0]

        assert_trees_close(jax.jit(run)(x), want, 1e-4)
        assert "does not know the option gain" in reasons(run, x)[0]

    check(classes[1])
    with jaxnorm.accelerate():
        check(classes[0])


_RMS_NORMS = {case.framework: case for case in USUAL if case.layer == "RMSNorm"}


@each("framework", FRAMEWORKS)
def test_a_constructor_option_of_a_newer_framework_runs_the_stock_code(monkeypatch, framework):
    classes = _newer_adapter(monkeypatch, framework, "RMSNorm", _NEW_OPTIONS[framework])
    _check_runs_stock_code_with_gain(_RMS_NORMS[framework], classes, {"gain": 3.0}, {})


def test_a_call_argument_of_a_newer_framework_runs_the_stock_code(monkeypatch):
    edits = {"self, x, *,": "self, x, *, gain=1.0,", "return _norm": "return gain * _norm"}
    classes = _newer_adapter(monkeypatch, "linen", "RMSNorm", edits)
    _check_runs_stock_code_with_gain(_RMS_NORMS["linen"], classes, {}, {"gain": 3.0})


def test_a_method_that_another_library_replaced_stays_in_force(monkeypatch):
    (nnx, _), x = modules_of("nnx"), jnp.ones(4)
    edits = {"  def __call__(": "  __call__ = lambda self, x: 3 * x\n\n  def unused("}
    stock, ours = (
        layer_class(4, rngs=nnx.Rngs(0))
        for layer_class in _newer_adapter(monkeypatch, "nnx", "RMSNorm", edits)
    )
    assert ours(x).tolist() == [3] * 4
    assert "another library" in reasons(lambda x: ours(x), x)[0]
    with pytest.warns(UserWarning, match="leaves out RMSNorm.__call__"), jaxnorm.accelerate():
        assert stock(x).tolist() == [3] * 4


def test_a_learned_epsilon_runs_the_stock_code():
    (nnx, ours), x = modules_of("nnx"), normal((3, 4))

    def gradients(module):
        layer = module.RMSNorm(4, epsilon=nnx.Param(jnp.array(0.5)), rngs=nnx.Rngs(0))
        return nnx.jit(nnx.grad(lambda layer: layer(x).sum()))(layer)

    assert_trees_close(gradients(ours), gradients(nnx), 1e-6)


def test_an_input_passed_by_keyword_reaches_the_stock_code():
    (_, ours), x = modules_of("linen"), normal((3, 4))
    layer = ours.RMSNorm(use_scale=False)
    assert "mask" in reasons(lambda x: layer.apply({}, x=x, mask=x > 0), x)[0]


def _outcomes(case, prepare=lambda variables: variables):
    """The types and shapes of the results, or the error: stock, ours and accelerated."""
    x = case.input()

    def outcome(driver):
        driver.axis_name = case.axis_name
        try:
            return jax.eval_shape(
                lambda: driver.apply(*prepare(driver.init(x, **case.call)), x, **case.call)
            )
        except Exception as error:
            return type(error), str(error)

    stock, ours = case.drivers()
    outcomes = [outcome(stock), outcome(ours)]
    with jaxnorm.accelerate():
        return *outcomes, outcome(stock)


_UNEQUAL = {"mapped": "batch", "axis_name": "batch", "axis_index_groups": [[0], [1, 2, 3]]}


@each(
    ("case", "error"),
    [
        (flax_case("linen", "BatchNorm", "", axis_name="absent"), NameError),
        (flax_case("nnx", "BatchNorm", "", axis_name="absent"), NameError),
        (haiku_case("BatchNorm", "", cross_replica_axis="absent"), NameError),
        (equinox_case("BatchNorm", "", (3, 3), mode="batch"), NameError),
        (equinox_case("BatchNorm", "", (3, 3), mode="ema", axis_name=None), NameError),
        (flax_case("linen", "BatchNorm", "", **_UNEQUAL), NotImplementedError),
        (flax_case("linen", "LayerNorm", "", epsilon="1e-5"), TypeError),
        (flax_case("nnx", "BatchNorm", "", 5, use_scale=False, use_bias=False), TypeError),
        (haiku_case("RMSNorm", "", axis=(3, -1)), ValueError),
        (haiku_case("GroupNorm", "", groups=2, axis=(1, 7)), IndexError),
        (haiku_case("BatchNorm", "", axis=(0, 0, 1, 2)), ValueError),
        (equinox_case("GroupNorm", "", (6, 4), groups=2, channels=8), ValueError),
    ],
)
def test_a_layer_raises_what_the_stock_one_does(case, error):
    want, *got = _outcomes(case)
    assert want[0] is error
    assert got == [want, want]


@each(
    "case",
    [
        flax_case("linen", "BatchNorm", "", use_running_average=True),
        haiku_case("BatchNorm", "", call={"is_training": False}),
    ],
)
def test_running_statistics_with_another_axis_broadcast_as_in_the_stock_layer(case):
    def with_leading_axis(variables):
        return variables[0], jax.tree.map(lambda leaf: leaf[None], variables[1])

    want, *got = _outcomes(case, with_leading_axis)
    assert want[0].ndim == 5
    assert got == [want, want]


def test_haikus_group_norm_keeps_the_shape_of_its_first_input():
    modules = modules_of("haiku")

    def run(module):
        layer = module.GroupNorm(2, create_scale=False, create_offset=False)
        return layer(normal((2, 4, 6))), layer(normal((2, 8, 6)))

    got, want = (jax.jit(modules[0].transform(run).apply, static_argnums=2)({}, None, module)
                 for module in modules[::-1])  # fmt: skip
    assert_trees_close(got, want, 1e-5)


def test_nnx_group_norm_puts_its_parameters_along_its_feature_axis():
    modules, x = modules_of("nnx"), normal((2, 4, 4))

    def run(module):
        noise, rngs = jax.nn.initializers.normal(1.0), modules[0].Rngs(0)
        layer = module.GroupNorm(4, 2, scale_init=noise, rngs=rngs)
        layer.feature_axis = 1
        return layer(x)

    assert_trees_close(*(jax.jit(run, static_argnums=0)(module) for module in modules), 1e-5)


@each("framework", FRAMEWORKS)
def test_the_rate_has_the_functions_gradient_except_in_equinox_which_stops_it(kernels, framework):
    (_, ours), x, key = modules_of(framework), jnp.ones(64), jax.random.key(0)
    _, got = kernels.run(jax.value_and_grad(lambda r: drop(framework, ours, x, r, key).sum()), 0.5)
    want = jax.grad(lambda rate: jaxnorm.dropout(x, rate=rate, key=key).sum())(0.5)
    assert got == pytest.approx(0 if framework == "equinox" else float(want))
