"""The choice of an implementation, and how `explain` reports it."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from harness import BF16, each, normal

import jaxnorm
from jaxnorm.primitives import lowering
from jaxnorm.primitives.ffi import library

X = normal((4, 8), BF16)


def routes(fn, *args, **kwargs):
    return [(row.op, row.implementation) for row in jaxnorm.explain(fn, *args, **kwargs)]


def test_rows_and_table(kernels):
    def model(x):
        return jaxnorm.rms_norm(jaxnorm.layer_norm(x), implementation="xla")

    explanation = jaxnorm.explain(model, X)
    assert [dict(zip(row._fields[:5], row, strict=False)) for row in explanation] == [
        {"op": op, "shape": (4, 8), "dtype": BF16, "implementation": where, "reason": reason}
        for op, where, reason in [
            ("layer_norm", kernels.name, ""),
            ("rms_norm", "xla", 'implementation="xla"'),
        ]
    ]
    assert [line.split()[0] for line in str(explanation).splitlines()] == [
        "op",
        "layer_norm",
        "rms_norm",
    ]


def test_each_call_is_listed_in_order_also_when_already_compiled(kernels):
    @jax.jit
    def loss(x):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jaxnorm.rms_norm(x), x)
        jaxnorm.rms_norm(x + 1)  # Unused.
        return jaxnorm.layer_norm(jaxnorm.layer_norm(x)).sum()

    step = jax.jit(jax.grad(loss))
    step(X)
    forward = ["rms_norm", "layer_norm", "layer_norm"]
    want = [(op, kernels.name) for op in (*forward, *(f"{op}_backward" for op in forward[::-1]))]
    assert routes(step, X) == routes(step, X) == want
    assert "jaxnorm.entry" not in step.lower(X).as_text()


def test_arguments_that_are_not_arrays_stay_static(kernels):
    x = jax.ShapeDtypeStruct((4, 8), BF16)
    assert routes(jaxnorm.layer_norm, x, axis=(0, 1), activation="relu") == [
        ("layer_norm", kernels.name)
    ]
    assert str(jaxnorm.explain(jnp.sin, x)) == "no jaxnorm calls"


def test_derivatives_in_plain_jax_are_listed(kernels):
    def reasons(fn):
        return {row.reason for row in jaxnorm.explain(fn, normal(8))}

    assert reasons(lambda x: jax.jvp(jaxnorm.rms_norm, (x,), (x,))) == {"", "forward mode"}
    assert "a higher derivative" in reasons(jax.hessian(lambda x: jaxnorm.rms_norm(x)[0]))


def test_native_says_why_it_cannot(kernels):
    x, scale = jnp.ones((2,) * 9), jnp.ones((2, 1) * 4 + (2,))
    assert "runs of axes" in jaxnorm.explain(jaxnorm.layer_norm, x, scale)[0].reason
    with pytest.raises(
        ValueError, match=r'"native" finds no kernel for layer_norm: .* runs of axes'
    ):
        jaxnorm.layer_norm(x, scale, implementation="native")


@each("function", [jaxnorm.layer_norm, jaxnorm.softmax])
def test_a_transpose_is_named(kernels, function):
    def route(axis):
        (row,) = jaxnorm.explain(function, normal((2, 3, 4, 5)), axis=axis)
        return row.implementation, row.reason

    assert route((1, 2)) == route(0) == (kernels.name, "")
    assert route((0, 2)) == (kernels.name, "through a transpose")


def test_the_environment_decides_only_when_the_caller_does_not(kernels, monkeypatch):
    jaxnorm.rms_norm(X)
    monkeypatch.setenv("JAXNORM_IMPLEMENTATION", "xla")
    assert routes(jaxnorm.rms_norm, X) == [("rms_norm", "xla")]
    assert routes(jaxnorm.rms_norm, X, implementation="native") == [("rms_norm", kernels.name)]
    monkeypatch.setenv("JAXNORM_IMPLEMENTATION", "fast")
    with pytest.raises(ValueError, match=r"JAXNORM_IMPLEMENTATION must be .* not 'fast'"):
        jaxnorm.rms_norm(X)


def lowered_for(platform, **keywords):
    traced = jax.jit(lambda x: jaxnorm.rms_norm(x, **keywords)).trace(X)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.skipif(not library.LIBRARIES["cuda"].module, reason="needs the CUDA kernels")
def test_a_gpu_leaves_a_decoders_norms_to_xla():
    def uses_a_kernel(function, shape, dtype=BF16, platform="cuda"):
        traced = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, dtype))
        return "@jaxnorm_" in traced.lower(lowering_platforms=(platform,)).as_text()

    for function in (jaxnorm.rms_norm, lambda x, **k: jaxnorm.add_rms_norm(x, x, **k)[0]):
        assert not uses_a_kernel(function, (8, 8, 4096))
        assert uses_a_kernel(function, (65, 4096))
        assert uses_a_kernel(function, (8, 512))
        assert uses_a_kernel(function, (8, 4096), platform="cpu")
        assert uses_a_kernel(partial(function, implementation="native"), (8, 4096))
        assert uses_a_kernel(lambda x, f=function: jax.vjp(f, x), (8, 4096))


@pytest.mark.skipif(not library.LIBRARIES["cuda"].module, reason="needs the CUDA kernels")
def test_a_gpu_leaves_short_split_rows_of_a_residual_rms_norm_to_xla():
    mesh = jax.sharding.AbstractMesh((2,), ("a",), (jax.sharding.AxisType.Explicit,))

    def kernels(function, width, spec=(None, "a"), **keywords):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        step = jax.grad(lambda x: function(x, x, **keywords)[0].sum())
        with jax.sharding.use_abstract_mesh(mesh):
            traced = jax.jit(step).trace(
                jax.ShapeDtypeStruct((256, width), BF16, sharding=sharding)
            )
            return traced.lower(lowering_platforms=("cuda",)).as_text().count("@jaxnorm_")

    assert kernels(jaxnorm.add_rms_norm, 1024) == 0
    assert kernels(jaxnorm.add_rms_norm, 1024, ("a",)) == 2
    assert kernels(jaxnorm.add_rms_norm, 1024, implementation="native") == 4
    assert kernels(jaxnorm.add_rms_norm, 4096) == kernels(jaxnorm.add_layer_norm, 1024) == 4


def test_the_reason_for_leaving_a_call_to_xla_is_given(cuda):
    (row,) = jaxnorm.explain(jaxnorm.rms_norm, normal((8, 4096), BF16))
    assert (row.implementation, row.reason) == ("xla", "XLA is faster on up to 64 rows")


def test_a_platform_without_kernels_gets_plain_jax():
    assert "custom_call" not in lowered_for("tpu")
    with pytest.raises(ValueError, match="no kernels for this platform"):
        lowered_for("tpu", implementation="native")


@each("platform, cure", [("cuda", "JAXNORM_CUDA=ON pip install"), ("rocm", "JAXNORM_ROCM=ON pip")])
def test_a_gpu_without_a_library_warns_once(monkeypatch, platform, cure):
    monkeypatch.setitem(library.LIBRARIES, platform, library.Library(None, "it is missing"))
    monkeypatch.setattr(library, "why_no_kernels", library.why_no_kernels.__wrapped__)
    lowering._warn_once.cache_clear()
    with pytest.warns(UserWarning, match=cure) as caught:
        texts = [lowered_for(platform, epsilon=epsilon) for epsilon in (0.1, 0.2)]
    assert len(caught) == 1
    assert not any("custom_call" in text for text in texts)
