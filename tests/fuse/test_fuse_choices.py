"""What `implementation=None` leaves to XLA, what `explain` says, and what the pass itself costs."""

import cProfile
import inspect
import pstats
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from fusing import (
    BF16,
    F32,
    MATRIX,
    B,
    R,
    W,
    X,
    assert_close,
    labels_of,
    ln,
    mean,
    native,
    rms,
    sites,
    with_gradients,
)

import jaxnorm
from jaxnorm._fuse import compat
from jaxnorm.primitives.ffi import library


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.fixture
def as_if_on_cuda(monkeypatch):
    """The pass chooses as it would for an NVIDIA GPU. The program is still lowered for this one."""
    monkeypatch.setattr(compat, "default_platform", lambda: "cuda")
    monkeypatch.setattr(library, "why_no_kernels", lambda platform: "")


def wide_rms(x):
    return rms((x + x * x).astype(F32)).astype(x.dtype)


def mlp(x):
    w = x[: x.shape[-1]]
    return jax.nn.gelu(x @ w + w[0]) @ w


def swiglu(x):
    w = x[: x.shape[-1]]
    return jax.nn.silu(x @ w + w[0]) * x


def loss(x):
    return optax.softmax_cross_entropy_with_integer_labels(x, x[..., 0].astype(int))


def lowered(fn, x):
    text = jax.jit(lambda x: fn(x)).lower(x).compile().as_text()
    return sorted(re.findall(r"= (\w+\[[\d,]*\])\S* ([\w-]+)\(", text))


CHOICES = {
    "training": (wide_rms, shaped(8, 512, 1024), "", ""),
    "decoding": (wide_rms, shaped(8, 1, 4096), "so few values", "so few values"),
    "narrow": (ln, shaped(2**20, 4), "rows of 4", "rows of 4"),
    "qk_norm": (rms, shaped(2**16, 128), "without a gradient", ""),
    "mlp": (mlp, shaped(4096, 1024), "without a gradient", ""),
    "swiglu": (swiglu, shaped(4096, 1024), "what follows", "what follows"),
    "packed_gate": (jax.nn.glu, shaped(4096, 1024), "without a gradient", ""),
    "transpose": (
        lambda x: jax.nn.softmax(x, (0, 2)),
        shaped(64, 512, 64),
        "transpose",
        "transpose",
    ),
    "odd_planes": (
        lambda x: ln(x.reshape(8, 4, -1)).reshape(x.shape) * x[0, :, :1, :1],
        shaped(8, 64, 33, 33),
        "runs of 1089",
        "runs of 1089",
    ),
    "many_odd_planes": (
        lambda x: ln(x.reshape(64, 4, -1)).reshape(x.shape) * x[0, :, :1, :1],
        shaped(64, 256, 7, 7),
        "",
        "",
    ),
    "batch_norm": (
        lambda x: jax.nn.relu(ln(x, (0, 1))),
        shaped(64, 196, 256),
        "without a gradient",
        "",
    ),
    "pair_norm": (ln, shaped(384, 384, 128), "without a gradient", ""),
    "sampling": (jax.nn.log_softmax, shaped(1, 151936), "", ""),
    "small_loss": (loss, shaped(128, 1000), "", ""),
}


@pytest.mark.usefixtures("as_if_on_cuda")
@pytest.mark.parametrize("name", CHOICES)
def test_a_gpu_keeps_the_faster_code(name):
    fn, x, *reasons = CHOICES[name]
    fused = jaxnorm.fuse(fn)
    for program, reason in zip((fused, lambda x: jax.vjp(fused, x)), reasons, strict=True):
        rows = [row for row in jaxnorm.explain(program, x) if row.op != "moments"]
        assert {row.implementation == "xla" for row in rows} == {bool(reason)}
        assert reason in rows[-1].reason
    assert "xla" not in [row.implementation for row in jaxnorm.explain(native(fn), x)]


@pytest.mark.usefixtures("as_if_on_cuda")
@pytest.mark.parametrize("name", ["decoding", "qk_norm", "batch_norm"])
def test_a_site_that_is_left_compiles_as_it_did(name):
    fn, x, *_ = CHOICES[name]
    assert lowered(jaxnorm.fuse(fn), x) == lowered(fn, x)


def test_a_site_that_only_pays_under_a_gradient(cpu):
    def fn(x, b):
        step = jax.checkpoint(lambda x, _: (jax.nn.silu(ln(x + jnp.sin(x)) + b[0]), None))
        return jax.lax.scan(step, x, length=2)[0]

    x, fused = X.reshape(3, 32), jaxnorm.fuse(fn)
    assert [row.implementation for row in jaxnorm.explain(fused, x, B)] == ["xla"]
    assert_close(jax.jit(fused)(x, B), jax.jit(fn)(x, B))
    got = cpu.watch(lambda: jax.jit(lambda: with_gradients(fused, x, B))())
    assert_close(got, jax.jit(lambda: with_gradients(fn, x, B))())


def test_parameters_as_large_as_x_stay_outside(cpu):
    x = shaped(64, 64, 128)
    fused = jaxnorm.fuse(lambda x, r: ln(x + r) * x[0, 0] * (1 + r) + r)
    assert labels_of(jaxnorm.explain(fused, x, x)) == ["add_layer_norm: residual, scale"]


def test_a_platform_without_kernels_keeps_the_program(monkeypatch):
    monkeypatch.setattr(compat, "default_platform", lambda: "tpu")
    assert sites(wide_rms, X, implementation=None) == ["rms_norm [jaxnorm has no kernels for tpu]"]


def test_xla_takes_the_plain_definitions(check, monkeypatch):
    expected = 'rms_norm: scale [implementation="xla"]'
    check(rms, (X, W), expected, implementation="xla")
    monkeypatch.setenv("JAXNORM_IMPLEMENTATION", "xla")
    assert sites(rms, X, W, implementation=None) == [expected]


def test_explain_gives_the_users_lines():
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    def model(x, epsilon):
        x = nn.LayerNorm(use_scale=False, use_bias=False).apply({}, x)
        x = jnp.sin(x) * jax.lax.rsqrt(mean(x * x))  # No site.
        x = jax.nn.log_softmax(x)
        x = x * jax.lax.rsqrt(mean(x * x) + epsilon)
        x = jaxnorm.rms_norm(x)
        return jaxnorm.rms_norm(x).sum()

    start = inspect.getsourcelines(model)[1]
    rows = jaxnorm.explain(jax.grad(native(model)), X, R[0, 0, 0, ...])
    lines = [f"{__file__}:{start + line}" for line in (1, 3, 4, 5, 6, 6, 5, 3, 1)]
    assert [row.source for row in rows] == lines


def test_the_work_of_the_pass_is_linear_in_the_layers():
    def calls(layers):
        def model(x, w):
            for _ in range(layers):
                h = jax.nn.softmax(jnp.where(jnp.tri(6, 8, dtype=bool), ln(x) * w @ MATRIX, -1e9))
                x = x + jax.nn.gelu(h @ MATRIX + w)
            return x

        with cProfile.Profile() as profile:
            jax.make_jaxpr(native(model))(X, W)
        counts = pstats.Stats(profile).stats.items()
        return sum(count for (file, *_), (count, *_) in counts if "jaxnorm/_fuse" in file)

    calls(1)
    assert 9 < calls(30) / calls(3) < 11


def test_a_chain_longer_than_pythons_stack(cpu):
    def fn(x):
        x = rms(x)
        for _ in range(sys.getrecursionlimit()):
            x = x.reshape(12, 8).reshape(2, 6, 8)
        return x * W

    assert sites(fn, X) == ["rms_norm: scale"]


def test_importing_jaxnorm_does_not_load_the_pass():
    code = "import sys, jaxnorm; assert not {'jax.extend', 'jaxnorm._fuse.graph'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_float32_parameters_reach_the_kernels_without_a_cast(cpu):
    def fn(x, w, b):
        h = jax.nn.gelu(x @ MATRIX.astype(BF16) + b.astype(BF16))
        return ln((x + (h + b.astype(BF16))).astype(F32)).astype(BF16) * w.astype(BF16)

    x = X.astype(BF16)
    assert sites(fn, x, W, B) == [
        "bias_act_dropout: bias, gelu",
        "add_layer_norm: x_bias, residual, scale",
    ]
    assert "x8xbf16>" in (text := jax.jit(native(fn)).lower(x, W, B).as_text())
    assert not re.search(r"tensor<(1x)*8xbf16>", text)
    assert_close(cpu.watch(lambda: jax.jit(native(fn))(x, W, B)), fn(x, W, B), 2e-2)
