"""Each norm layer against the stock one."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import FRAMEWORKS, default_promotion, modules_of, native  # noqa: F401
from harness import BF16, F16, F64, assert_same_bits, each, normal
from jax.extend.core import jaxprs_in_params
from layer_cases import ON_KERNELS, ON_STOCK_CODE, USUAL

import jaxnorm

pytestmark = pytest.mark.usefixtures("native")


def trained(variables):
    """Parameters and statistics that differ from their initial values, and from each other."""
    leaves, tree = jax.tree.flatten(variables)
    return tree.unflatten(
        (0.5 + np.abs(normal(leaf.shape, seed=seed))).astype(leaf.dtype)
        if jnp.issubdtype(leaf.dtype, jnp.inexact)
        else np.asarray(leaf) + (2 if leaf.dtype != bool else False)
        for seed, leaf in enumerate(leaves)
    )


def three_steps(case, driver, variables):
    """Each step's result, gradients and state."""

    @jax.jit
    def step(parameters, state, x):
        y, pullback, state = jax.vjp(
            lambda p, x: driver.apply(p, state, x, **case.call), parameters, x, has_aux=True
        )
        if not jnp.issubdtype(y.dtype, jnp.inexact):
            return y, (), state
        gradients = pullback(normal(y.shape, y.dtype, seed=9))
        return y, gradients[: 1 + jnp.issubdtype(x.dtype, jnp.inexact)], state

    (parameters, state), steps = variables, []
    for seed in range(3):
        steps.append(step(parameters, state, case.input(seed)))
        state = steps[-1][-1]
    return steps


@pytest.fixture(autouse=True)
def _defined_initial_state(monkeypatch):
    """Equinox's moving averages start as `jnp.empty`, which on a GPU holds anything."""
    monkeypatch.setattr(jnp, "empty", lambda shape, dtype=None: jnp.full(shape, 7, dtype))


def assert_alike(got, want, tolerance):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        a, b = (np.asarray(array).astype(np.complex128) for array in (a, b))
        assert np.abs(a - b).max() <= tolerance * max(np.abs(b).max(), 1), path


def tolerance_of(case):
    """The stock layers round at each step, and their usual variance cancels."""
    types = [case.dtype, *(v for v in case.options.values() if isinstance(v, np.dtype))]
    return 5e-2 if BF16 in types else 5e-3 if F16 in types else 2e-5


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def moves_of_activations(function, x):
    """The casts and transposes of arrays as large as x."""
    return [
        equation
        for equation in equations(jax.make_jaxpr(function)(x).jaxpr)
        if equation.primitive.name in ("convert_element_type", "transpose")
        and equation.invars[0].aval.size == x.size
        # Bits of statistics, which are as large as x where each instance of a vmap has one sample.
        and equation.invars[0].aval.dtype.kind != "u"
    ]


@each("case", ON_KERNELS)
def test_a_layer_equals_the_stock_one_and_runs_on_kernels(kernels, case):
    stock, ours = case.drivers()
    with jax.enable_x64(case.dtype == F64):
        x = case.input()
        with default_promotion():
            initial = jax.jit(lambda x: stock.init(x, **case.call))(x)
            variables = trained(initial)
            want = three_steps(case, stock, variables)
        own = jax.jit(lambda x: ours.init(x, **case.call))(x)
        assert_alike(own, initial, tolerance_of(case))
        got = kernels.watch(lambda: three_steps(case, ours, variables))
        assert_alike(got, want, tolerance_of(case))

        def forward(x):
            return ours.apply(*variables, x, **case.call)[0]

        rows = jaxnorm.explain(forward, x)
        assert {row.implementation for row in rows} == {kernels.name}
        assert rows[-1].op == case.op
        assert any(row.reason for row in rows) == case.transposes, rows
        has_own_cast = case.dtype.kind == "i" or got[0][0].dtype.kind == "c"
        assert has_own_cast or not moves_of_activations(forward, x)


@each("case", ON_STOCK_CODE)
def test_what_no_kernel_covers_runs_the_frameworks_code(case):
    (stock, ours), x = case.drivers(), case.input()
    with default_promotion():
        variables = trained(jax.jit(lambda x: stock.init(x, **case.call))(x))
        assert_alike(trained(jax.jit(lambda x: ours.init(x, **case.call))(x)), variables, 0)
        assert_alike(*(three_steps(case, driver, variables) for driver in (ours, stock)), 1e-6)
        (row,) = jaxnorm.explain(lambda x: ours.apply(*variables, x, **case.call)[0], x)
    assert row.implementation == "xla"
    assert "the framework's own code" in row.reason
    assert case.op in row.reason


@each("case", USUAL)
def test_checkpoints_load_both_ways(kernels, case):
    drivers, x = case.drivers(), case.input()
    with default_promotion():
        initial = [jax.jit(lambda x, d=d: d.init(x, **case.call))(x) for d in drivers]
        variables, results = trained(initial[0]), []
        for saver, loader, like in zip(drivers[::-1], drivers, initial, strict=True):
            loaded = loader.load(saver.save(variables), like)
            assert_same_bits(loaded, variables)
            results.append(jax.jit(lambda *a, d=loader: d.apply(*a, **case.call))(*loaded, x))
    assert_alike(*results, 2e-5)


@each("case", USUAL)
def test_the_default_epsilon_is_the_stock_one(kernels, case):
    (stock, ours), x = case.drivers(), case.input() * 1e-3
    with default_promotion():
        variables = jax.jit(lambda x: stock.init(x, **case.call))(x)
        want = jax.jit(lambda x: stock.apply(*variables, x, **case.call)[0])(x)
    jax.eval_shape(lambda x: ours.init(x, **case.call), x)
    assert_alike(kernels.run(lambda x: ours.apply(*variables, x, **case.call)[0], x), want, 2e-5)


def check_activation(case, activation, function, run):
    (stock, ours), x = case.drivers(activation=activation), case.input()
    with default_promotion():
        variables = trained(jax.jit(lambda x: stock.init(x, **case.call))(x))
        jax.eval_shape(lambda x: ours.init(x, **case.call), x)
        want = jax.jit(lambda x: function(stock.apply(*variables, x, **case.call)[0]))(x)

        def forward(x):
            return ours.apply(*variables, x, **case.call)[0]

        assert_alike(run(forward, x), want, 2e-5)
        return {equation.primitive.name for equation in equations(jax.make_jaxpr(forward)(x).jaxpr)}


@each("case", USUAL)
def test_the_activation_runs_in_the_kernel(kernels, case):
    assert "logistic" not in check_activation(case, "silu", jax.nn.silu, kernels.run)


@each("case", [case for case in USUAL if case.layer == "LayerNorm"])
def test_any_function_is_an_activation(kernels, case):
    assert "tanh" in check_activation(case, jnp.tanh, jnp.tanh, kernels.run)


@each("case", [case for case in ON_STOCK_CODE if case.dtype.kind != "i"])
def test_the_activation_follows_the_frameworks_code_too(case):
    check_activation(case, "gelu", jax.nn.gelu, lambda function, x: jax.jit(function)(x))


@each("case", [case for case in ON_KERNELS if np.shape(case.call.get("scale")) == case.shape])
def test_the_activation_follows_a_scale_for_each_pixel(kernels, case):
    check_activation(case, "gelu_exact", lambda y: jax.nn.gelu(y, False), kernels.run)


@each("case", [USUAL[0], ON_STOCK_CODE[0]])
def test_an_unknown_activation_is_an_error(case):
    with default_promotion(), pytest.raises(ValueError, match=r"activation must be .* not 'swish'"):
        check_activation(case, "swish", jax.nn.silu, lambda function, x: function(x))


@each("framework", FRAMEWORKS)
def test_every_stock_layer_has_a_subclass_with_its_arguments(framework):
    stock, ours = modules_of(framework)
    names = "LayerNorm RMSNorm GroupNorm InstanceNorm BatchNorm Dropout dropout".split()  # noqa: SIM905
    assert set(ours.__all__) == {name for name in names if hasattr(stock, name)}

    def arguments(function):
        return {
            p.name: (p.kind, p.default) for p in inspect.signature(function).parameters.values()
        }

    for name in ours.__all__:
        theirs, own = getattr(stock, name), getattr(ours, name)
        if name == "dropout":
            assert arguments(own) == arguments(theirs)
            continue
        listed = arguments(own.__init__)
        if name.endswith("Norm"):
            assert listed.pop("activation") == (inspect.Parameter.KEYWORD_ONLY, None)
        assert [*listed.items()] == [*arguments(theirs.__init__).items()]
        assert issubclass(own, theirs)
        assert arguments(own.__call__) == arguments(theirs.__call__)
