"""The mask: its bits, which may never change, and their quality."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import BF16, DTYPES, F32, each, kernel_calls
from oracle_dropout import KEY, bits_from, mask_of, philox
from quick_compiler import compiling_quickly

import jaxnorm
from jaxnorm._ops.dropout import kernels as dropout
from jaxnorm._ops.dropout import philox as reference
from jaxnorm.primitives.axes import Rows
from jaxnorm.primitives.call import Call, Slot
from jaxnorm.primitives.ffi import rows

# Random123's known answers for Philox4x32-10: counter, key, output.
KNOWN = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN)
def test_philox_matches_its_known_answers(counter, key, output):
    assert [*map(int, philox(counter, key))] == output
    words = reference.philox(jnp.array(counter, jnp.uint32), jnp.array(key, jnp.uint32))
    assert [*map(int, words)] == output


def test_the_stream_is_pinned(backend):
    mask = backend.run(
        lambda key: backend.bind(jaxnorm.dropout_mask)((4, 16), rate=0.5, key=key), KEY
    )
    assert np.packbits(mask).tobytes().hex() == "be642e3b3a7ea6c9"


@each("words", [1, 2, 4])
def test_masks_equal_the_definition(backend, words):
    key = np.array([3, 0xFFFFFFFF, 5, 0x80000000][:words], np.uint32)
    requests = [
        ((), ()),
        ((0, 3), ()),
        ((70001,), ()),
        ((300, 1024), ()),
        ((37, 1023), ()),
        ((2, 9, 4100), ()),
    ]
    requests += [
        ((5, 6, 7, 24), dims) for dims in [(), (0,), (1, 2), (-1,), (1, 2, 3), (0, 2), (0, 1, 2, 3)]
    ]
    requests += [((40, 5, 9001), (1,)), ((33, 9001), (1,))]
    function = backend.bind(jaxnorm.dropout_mask)
    with compiling_quickly():  # Integers do not round.
        masks = backend.run(
            lambda k: [function(s, rate=0.3, key=k, broadcast_dims=d) for s, d in requests], key
        )
    for (shape, dims), mask in zip(requests, masks, strict=True):
        assert mask.dtype == bool
        np.testing.assert_array_equal(mask, mask_of(shape, 0.3, [*key, 0], dims))


def test_every_cpu_build_draws_the_same(cpu_build):
    mask = cpu_build.run(lambda key: jaxnorm.dropout_mask((9, 4101), rate=0.3, key=key), KEY)
    np.testing.assert_array_equal(mask, mask_of((9, 4101), 0.3, KEY))


@each("width", [16, 19])
def test_indices_beyond_32_bits(backend, width):
    """As for the last shard of a huge array."""

    class LastRows(Rows):
        def shards(self, axis):
            return 2**30 if axis == -2 else 1

        def start(self, axis):
            return jnp.uint32(3 * 2**30 - 3) if axis == -2 else 0

    options = dropout.DropoutOptions(0.5, False, (-2, -1))
    call = Call(
        operands=("x", "key"),
        results=(Slot("total", F32),),
        axes=(),
        numbered=(-2, -1),
        options=options,
        implementation=None,
    )
    signature = dropout.dropout.forward.signature
    run = type(signature).evaluate if backend.name == "xla" else rows.launch

    def shard(key):
        operands = {"x": jnp.ones((3, width)), "key": key[None, None]}
        return run(signature, call, LastRows((3 * 2**30, width), ()), operands)["total"]

    want = bits_from((3 * 2**30 - 3) * width, 3 * width, KEY) >= 2**15
    np.testing.assert_array_equal(backend.run(shard, KEY).ravel(), want)


def test_every_function_and_type_has_the_same_mask(backend, x64):
    def zeros_of_all(key):
        def each_function(x):
            drop = {"rate": 0.3, "key": key, "implementation": backend.implementation}
            yield jaxnorm.dropout(x, **drop)
            yield jaxnorm.dropout_add(x, 0 * x, **drop)
            yield jaxnorm.bias_act_dropout(x, activation="silu", **drop)
            yield jaxnorm.add_layer_norm(x, 0 * x, **drop)[1]
            yield jaxnorm.add_rms_norm(x, 0 * x, axis=(1, 2), **drop)[1]

        return [y for dtype in DTYPES for y in each_function(jnp.ones((3, 5, 21), dtype))]

    for y in backend.run(zeros_of_all, KEY):
        np.testing.assert_array_equal(y != 0, mask_of((3, 5, 21), 0.3, KEY))


def test_a_compiled_program_draws_anew_for_each_key_and_rate(backend):
    program = jax.jit(
        lambda key, rate: backend.bind(jaxnorm.dropout_mask)((999,), rate=rate, key=key)
    )
    for seed, rate in enumerate([0.1, 0.1, 0.9, 0.0, 1.0, 2**-16, -3.0, 7.0, np.nan]):
        key = jax.random.key(seed)
        clamped = min(rate, 1) if rate > 0 else 0
        want = mask_of((999,), clamped, np.asarray(jax.random.key_data(key)))
        np.testing.assert_array_equal(backend.watch(lambda k=key, r=rate: program(k, r)), want)


def test_vmap_equals_a_loop(backend):
    keys, rates = np.array([[1, 2], [3, 4], [5, 6]], np.uint32), np.array([0.2, 0.5, 0.8], F32)
    x = np.ones((3, 6, 21), BF16)

    def kept(x, key, rate):
        return backend.bind(jaxnorm.dropout)(x, rate=rate, key=key) != 0

    for in_axes in [(0, None, None), (0, 0, None), (None, 0, 0), (0, None, 0)]:
        args = [
            a[0] if axis is None else a for a, axis in zip((x, keys, rates), in_axes, strict=True)
        ]
        assert len(kernel_calls(jax.vmap(kept, in_axes), *args)) == (backend.name != "xla")
        for i, got in enumerate(backend.run(jax.vmap(kept, in_axes), *args)):
            key, rate = (
                a[0 if axis is None else i]
                for a, axis in zip((keys, rates), in_axes[1:], strict=True)
            )
            np.testing.assert_array_equal(got, mask_of((6, 21), rate, key))


def test_shares_are_right_and_nothing_is_correlated(kernels):
    first, rbg = jax.random.key(0), jax.random.key(0, impl="rbg")
    keys = [first, jax.random.key(1), *jax.random.split(first), jax.random.fold_in(first, 7)]
    keys += [
        jax.random.key(2, impl="rbg"),
        jax.random.key(3, impl="rbg"),
        *jax.random.split(jax.random.fold_in(rbg, 9)),
    ]
    size, rate = 512, 0.3
    masks = kernels.run(
        lambda keys: [jaxnorm.dropout_mask((size, size), rate=rate, key=k) for k in keys], keys
    )
    unit = (np.array(masks) - (1 - rate)) / np.sqrt(rate * (1 - rate))

    def assert_noise(sums, terms):  # Six standard deviations.
        assert np.abs(sums).max() < 6 * np.sqrt(terms)

    assert_noise(unit.sum(1), size)
    assert_noise(unit.sum(2), size)
    assert_noise(unit.sum((1, 2)), size**2)
    for vectors in (unit[0], unit[0].T, unit[-1], unit.reshape(len(keys), -1)):
        assert_noise(np.triu(vectors @ vectors.T, 1), vectors.shape[1])
