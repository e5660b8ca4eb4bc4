"""Each engine on more than 2**32 values on a GPU, and 2**31 on the CPU. It needs `--huge`.

The input repeats a small block, so the results must repeat the block's. No block's size is a power
of two, so an index that wraps round lands on other values. Run it with `-n 0`: it takes 17 GB on
the CPU and 34 GB on a GPU.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import BF16, F32, assert_within, each, gradient_bound, normal, result_bound, wide
from oracle_dropout import KEY, bits_from

import jaxnorm


def _scaled(function, **options):
    return lambda x, scale, **choice: function(x, scale, **options, **choice)


def _unscaled(function, **options):
    return lambda x, scale, **choice: function(x, **options, **choice)


def _cross_entropy(x, scale, **choice):
    labels = jnp.arange(len(x), dtype=jnp.int32) % 3 * 1000
    return jaxnorm.cross_entropy(x, labels, **choice)[:, None]


# A function and its block, which is repeated along the first axis.
ENGINES = {
    "ragged_rows": (_scaled(jaxnorm.layer_norm), (3, 4099)),
    "short_rows": (_scaled(jaxnorm.layer_norm), (3, 77)),
    "whole_rows": (_scaled(jaxnorm.rms_norm), (3, 768)),
    "wide_rows": (_unscaled(jaxnorm.softmax), (3, 40000)),
    "one_row": (_unscaled(jaxnorm.layer_norm, axis=(0, 1)), (3, 1001)),
    "fold": (_cross_entropy, (3, 50257)),
    "row_moments": (_unscaled(jaxnorm.var, axis=-1, keepdims=True), (3, 1536)),
    "held_groups": (_scaled(jaxnorm.group_norm, num_groups=8), (3, 64, 96)),
    "long_channels": (_scaled(jaxnorm.batch_norm), (21, 24)),
    "planes": (_unscaled(jaxnorm.batch_norm, channel_axis=1), (3, 5, 4096)),
    "inner_axis": (_unscaled(jaxnorm.log_softmax, axis=1), (3, 37, 200)),
}


@pytest.fixture
def values(kernels, request):
    if not request.config.getoption("--huge"):
        pytest.skip("needs --huge")
    return 2 ** (32 if kernels.name == "cuda" else 31) + 2**20


@each("engine", ENGINES)
def test_every_copy_of_a_block_is_right(kernels, values, engine):
    function, shape = ENGINES[engine]
    block, scale = normal(shape, BF16), normal(shape[-1], F32, 1)
    repeats = values // block.size + 1
    x = jax.jit(jnp.tile, static_argnums=1)(block, (repeats, *[1] * (len(shape) - 1)))

    def pulled_back(function, x, scale):
        y, pull_back = jax.vjp(function, x, scale)
        return pull_back(jnp.abs(x) if y.shape == x.shape else jnp.ones_like(y))

    def check(got, want, bound):
        """Compares bit patterns, which a reduction does not widen."""
        copies = np.asarray(got) if kernels.name == "cpu" else got
        copies = copies.view(f"uint{8 * got.dtype.itemsize}").reshape(repeats, *want.shape)
        for extreme in (copies.min(0), copies.max(0)):
            assert_within(np.asarray(extreme).view(got.dtype), wide(want), bound, None)

    plain, ours = partial(function, implementation="xla"), kernels.bind(function)
    want_dx, want_dscale = pulled_back(plain, block.astype(F32), scale)
    y = kernels.watch(lambda: jax.jit(ours)(x, scale))
    check(y, plain(block.astype(F32), scale), result_bound(BF16))
    del y
    dx, dscale = kernels.watch(lambda: jax.jit(partial(pulled_back, ours))(x, scale))
    check(dx, want_dx, gradient_bound(BF16))
    assert_within(np.asarray(dscale), repeats * wide(want_dscale), gradient_bound(F32))


def test_the_mask_counts_on(kernels, values):
    def last_row(one):
        x = jnp.broadcast_to(one, (values // 1024, 1024))
        y, pull_back = jax.vjp(partial(kernels.bind(jaxnorm.dropout), rate=0.5, key=KEY), x)
        return y[-1], pull_back(x)[0][-1]

    want = 2.0 * (bits_from(values - 1024, 1024, KEY) >= 2**15)
    for got in kernels.run(last_row, np.ones((), BF16)):
        np.testing.assert_array_equal(wide(got), want)
