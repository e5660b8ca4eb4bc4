"""Gated activations, and RMS norm with a gate, a rotation or a second norm, against float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guards import guarded
from harness import (
    BF16,
    DTYPES,
    F16,
    F32,
    F64,
    assert_same_bits,
    assert_trees_close,
    each,
    kernel_calls,
    normal,
    residuals,
    threshold_widths,
)
from oracle_neighbors import Neighbor, check_neighbors, gated_norms, gates, ropes, sandwiches

import jaxnorm

draw = Neighbor.draw
ACTIVATIONS = [None, "relu", "silu", "gelu", "gelu_exact", "sigmoid", "squared_relu"]
KINDS = {"gate": gates, "gated_norm": gated_norms, "rope": ropes, "sandwich": sandwiches}
every_kind = each("kind", KINDS)


def at_shapes(kind, shapes, dtype):
    return [problem for shape in shapes for problem in KINDS[kind](shape, dtype)]


@every_kind
@each("dtype", DTYPES)
def test_short_and_long_rows(backend, kind, dtype):
    shapes = [(5, 3, 8), (2, 3, 4098)]
    if backend.name != "xla":
        shapes += [(3, 5, width) for width in (2, 7, 30, 64, 100, 128, 256, 511, 512, 1152)]
        shapes += [(1, 2, 140002), (30, 70, 24)]
    check_neighbors(backend, *at_shapes(kind, shapes, dtype))


@each("kind", ["gate", "gated_norm", "sandwich"])
def test_both_sides_of_the_thresholds(kernels, kind):
    widths = threshold_widths(kernels)[::2]
    check_neighbors(kernels, *at_shapes(kind, [(2, width) for width in widths], BF16))


@every_kind
def test_results_that_bypass_the_caches(kernels, kind):
    check_neighbors(kernels, *at_shapes(kind, [(257, 64, 256)], F32)[-1:])


@every_kind
@each("dtype", [BF16, F64])
def test_every_cpu_build(cpu_build, kind, dtype):
    check_neighbors(cpu_build, *at_shapes(kind, [(3, 2, 46), (2, 1, 4134)], dtype))


@every_kind
@each("margin", [1, 64])
def test_only_its_own_memory_is_touched(kernels, kind, margin):
    with guarded(kernels, margin):
        check_neighbors(kernels, *at_shapes(kind, [(2, 3, w) for w in (14, 64, 9002)], BF16))


@each("kind", ["gate", "gated_norm", "rope"])
def test_no_rows(kind):
    for problem in at_shapes(kind, [(3, 0, 8)], F32):
        assert getattr(jaxnorm, problem.name)(**problem.arrays).shape == (3, 0, 8)


@each("kind", ["gate", "gated_norm"])
@each("dtype", [BF16, F32])
def test_every_activation(backend, kind, dtype):
    problems = (KINDS[kind]((5, 72), dtype, activation=name) for name in ACTIVATIONS)
    check_neighbors(backend, *(problem for some in problems for problem in some))


@each("dtype", DTYPES)
@each("up_first", [False, True])
def test_a_gate_with_biases(backend, dtype, up_first):
    both = {"x_bias": (1, 1, 36), "up_bias": (4, 1, 36)}
    check_neighbors(
        backend,
        draw("biased_gate", (4, 300, 72), dtype, both, up_first=up_first),
        draw("biased_gate", (5, 8208), dtype, {"up_bias": (1, 4104)}, up_first=up_first),
        draw("biased_gate", (4, 9, 36), dtype, both | {"up": ()}),
    )


@each("dtype", [BF16, F32, F64])
@each("width, pairs", [(128, 16), (80, 20), (96, 0), (33, 16), (64, 1), (1024, 256)])
def test_a_partial_rotation(backend, dtype, width, pairs):
    check_neighbors(backend, *ropes((5, 3, width), dtype, pairs, scale_offset=1.0, epsilon=0.1))


def test_tables_and_scales_of_any_broadcast(backend):
    shapes = [
        {"cos": (8,), "sin": (8,)},
        {"cos": (2, 5, 3, 8), "sin": (5, 1, 8), "scale": (3, 16)},
        {"cos": (2, 1, 1, 8), "sin": (3, 8), "scale": (1,)},
    ]
    check_neighbors(backend, *(draw("rms_norm_rope", (2, 5, 3, 16), BF16, s) for s in shapes))


def test_mixed_types(backend):
    table = dict.fromkeys(["cos", "sin"], (5, 16))
    check_neighbors(
        backend,
        draw("gated_activation", (5, 40), BF16, {"up": F32}),
        draw("gated_rms_norm", (5, 40), F16, {"gate": BF16}, scale_offset=1.0),
        draw("sandwich", (5, 40), BF16, {"residual": F32}),
        *(
            Neighbor(p.name, p.arrays, {"dtype": F32})
            for p in (*gates((5, 40), BF16), draw("rms_norm_rope", (5, 40), BF16, table))
        ),
        Neighbor(
            "gated_rms_norm",
            {"x": normal((5, 40)), "gate": normal((5, 40), seed=1)},
            {"dtype": BF16},
        ),
    )


@each("result", [0, 1])
def test_a_sandwich_with_one_cotangent(backend, result):
    check_neighbors(backend, *sandwiches((7, 264), BF16), through=[result])


@each("kind", ["gated_norm", "rope", "sandwich"])
def test_huge_and_zero_rows(backend, kind):
    # Mixed among a position's heads, of which the CPU measures eight at once.
    x = normal((2, 11, 64)) * np.resize(np.float32([1e30, 0, 1e-30, 1]), (2, 11, 1))
    check_neighbors(backend, *(p.with_arrays(x=x) for p in KINDS[kind](x.shape, F32)))


def test_an_activation_of_ones_own(backend):
    x, up = normal((3, 8)), normal((3, 8), seed=1)
    gate = backend.bind(partial(jaxnorm.gated_activation, activation=jnp.tanh))
    norm = backend.bind(partial(jaxnorm.gated_rms_norm, activation=jnp.tanh))
    got = backend.run(lambda x, up: (gate(x, up), gate(jnp.hstack([x, up])), norm(up, x)), x, up)
    want = np.tanh(x) * up
    rms = np.sqrt((up * up).mean(-1, keepdims=True) + 1e-5)
    assert_trees_close(got, (want, want, want / rms), 1e-5)
    assert gate(x.astype(BF16), up.astype(BF16)).dtype == BF16


def test_a_packed_gate_is_one_call_each_way_and_keeps_only_its_input(kernels):
    x, gate = normal((4, 64), BF16), kernels.bind(jaxnorm.gated_activation)

    def step(x):
        y, pull_back = jax.vjp(gate, x)
        return y, pull_back(y)

    assert [written for _, _, written in kernel_calls(step, x)] == [{"y"}, {"dpacked"}]
    assert not any(op in jax.jit(step).lower(x).as_text() for op in ("concatenate", "slice"))
    assert residuals(gate, x) == [((4, 2, 32), "bfloat16")]


def test_both_forms_of_a_gate_have_the_same_bits(kernels):
    x, gate = normal((9, 208), BF16), kernels.bind(jaxnorm.gated_activation)
    assert_same_bits(*kernels.run(lambda x: (gate(x), gate(*jnp.split(x, 2, -1))), x))


ONES = np.ones((2, 6), F32)


@each(
    "name, arguments, message",
    [
        ("gated_activation", [np.ones((2, 7))], r"x has the shape \(2, 7\).*an even size"),
        ("gated_activation", [1.0], r"x has the shape \(\)"),
        ("gated_activation", [ONES, ONES[0]], r"up has the shape \(6,\).*\(2, 6\)"),
        ("gated_rms_norm", [ONES, ONES[:, :3]], r"gate has the shape \(2, 3\).*\(2, 6\)"),
        ("gated_rms_norm", [1.0, 1.0], "x must have at least one axis"),
        ("rms_norm_rope", [ONES, None, ONES[:, :4], ONES[:, :4]], "cos has 4 .* 6 .* only 3 pairs"),
        ("rms_norm_rope", [ONES, None, ONES[:, :3], ONES[:, :2]], "cos has 3 .* sin has 2"),
        (
            "rms_norm_rope",
            [ONES, None, ONES[:, :3], np.ones((5, 3))],
            r"sin has the shape \(5, 3\)",
        ),
        ("rms_norm_rope", [ONES, None, 1.0, 1.0], r"cos has the shape \(\)"),
    ],
)
def test_errors(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(jaxnorm, name)(*arguments)
