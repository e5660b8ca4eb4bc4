"""Seeded draws of shapes, axes, types, options and stacks of transformations, against float64."""

import copy
import math
import random
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from cases import CASES, gradients, scanned, tangents
from harness import BF16, DTYPES, F16, F32, F64, assert_trees_close, each
from oracle_channels import Images, check_channels
from oracle_dropout import Fused, check_fused
from oracle_moments import check_moments
from oracle_norm import Problem, check_norms
from oracle_softmax import Attention, Prediction, check_losses, check_softmax

SEEDS = each("seed", range(4))
DRAWS = 6  # In each program.
ACTIVATIONS = [None, None, "relu", "silu", "gelu", "gelu_exact", "sigmoid", "squared_relu"]


class Draws(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = DTYPES[seed % len(DTYPES)]

    def shape(self, fewest_axes=1):
        """One long axis, often next to a multiple of 8, among short ones."""
        long = math.floor(2 ** self.uniform(2, 13)) // 8 * 8 + self.choice([0, 0, 1, 7])
        sizes = [self.randint(1, 5) for _ in range(self.randint(fewest_axes - 1, 3))]
        sizes.insert(self.choice([len(sizes), self.randint(0, len(sizes))]), max(long, 3))
        return tuple(sizes)

    def axes(self, shape):
        """Some axes, with the longest among them."""
        longest = shape.index(max(shape))
        return tuple(a for a in range(len(shape)) if a == longest or self.random() < 0.3)

    def broadcast(self, shape):
        return tuple(self.choice([1, size]) for size in shape)

    def maybe(self, value):
        return self.choice([None, value])

    def some(self, **options):
        return {name: value for name, value in options.items() if self.random() < 0.4}


@SEEDS
@each("name", ["layer_norm", "rms_norm"])
def test_norms(kernels, name, seed):
    draw = Draws(seed + 4 * len(name))

    def problem():
        shape = draw.shape()
        scale, bias = (draw.maybe(draw.broadcast(shape)) for _ in range(2))
        options = draw.some(epsilon=0.01, dtype=F64 if draw.dtype == F64 else F32)
        options |= {"axis": draw.axes(shape), "activation": draw.choice(ACTIVATIONS)}
        options |= draw.some(scale_offset=1.0) if scale else {}
        return Problem.draw(shape, draw.dtype, scale, bias, **options)

    check_norms(kernels, name, *(problem() for _ in range(DRAWS)))


@SEEDS
def test_fused_dropout(kernels, seed):
    draw = Draws(seed)
    parameters = {
        "dropout": [],
        "bias_act_dropout": ["bias"],
        "dropout_add": ["x_bias", "gate"],
        "add_rms_norm": ["x_bias", "gate", "scale"],
        "add_layer_norm": ["x_bias", "gate", "scale", "bias"],
    }

    def problem(name):
        shape = tuple(sorted(draw.shape()))
        shapes = {own: draw.broadcast(shape) for own in parameters[name] if draw.random() < 0.6}
        options = draw.some(upscale=False, broadcast_dims=(draw.randrange(len(shape)),))
        options["rate"] = draw.choice([0, 0.1, 0.5, 0.9])
        if "add" in name and draw.dtype in (F16, BF16):
            options |= draw.some(residual_type=F32)
        return Fused.draw(name, shape, draw.dtype, shapes=shapes, **options)

    check_fused(kernels, *map(problem, parameters))


@SEEDS
@each("name", ["softmax", "log_softmax"])
def test_softmax(kernels, name, seed):
    draw = Draws(seed + 4 * len(name))

    def problem():
        shape = draw.shape(2)
        options = draw.some(bias=draw.broadcast(shape), where=draw.broadcast(shape), soft_cap=6.0)
        options |= draw.some(**{draw.choice(["scale", "traced"]): 0.6})
        options |= draw.choice([{"causal": True}, {}, {"axis": draw.axes(shape)}])
        return Attention.draw(shape, draw.dtype, **options)

    check_softmax(kernels, name, *(problem() for _ in range(DRAWS)))


@SEEDS
def test_cross_entropy(kernels, seed):
    draw = Draws(seed)
    options = partial(draw.some, label_smoothing=0.1, ignore_index=0, soft_cap=8.0)
    shapes = (tuple(sorted(draw.shape(2))) for _ in range(DRAWS))
    check_losses(kernels, *(Prediction.draw(shape, draw.dtype, **options()) for shape in shapes))


@SEEDS
def test_channel_norms(kernels, seed):
    draw = Draws(seed)

    def problem(name):
        shape = [draw.randint(1, 4), draw.randint(3, 40), draw.randint(2, 40)]
        axis, groups = draw.randint(1, 3), draw.randint(1, 9)
        shape.insert(axis, groups * draw.choice([1, 2, 3, 8]))
        options = draw.some(affine=False, shortcut=True, epsilon=0.01)
        options |= {"num_groups": groups} if name == "group_norm" else draw.some(given=True)
        options |= draw.some(per_sample=True) if name != "batch_norm" else {}
        options |= {"channel_axis": axis, "activation": draw.choice(ACTIVATIONS)}
        return Images.draw(name, shape, draw.dtype, **options)

    check_channels(kernels, *map(problem, ["group_norm", "instance_norm", "batch_norm"] * 2))


@SEEDS
def test_moments(kernels, seed):
    draw = Draws(seed)
    shapes = [draw.shape() for _ in range(DRAWS)]
    check_moments(kernels, *((Problem.draw(s, draw.dtype).x, draw.axes(s)) for s in shapes))


def _mapped(function, draw):
    """Over a new axis of one argument."""
    place = draw.randrange(60)

    def mapped(*args):
        index = place % len(args)
        axis = place % (args[index].ndim + 1)

        def of_one(array):
            return function(*args[:index], array, *args[index + 1 :])

        results = jax.vmap(of_one, axis)(jnp.stack([args[index], jnp.cos(args[index])], axis))
        return tuple(result[0] + result[1] / 2 for result in results)

    return mapped


# Each keeps the arguments, and gives a tuple of arrays.
DERIVATIVES = [lambda f, _: gradients(f), lambda f, _: lambda *a: tangents(f)(*a)[1]]
TRANSFORMATIONS = [
    _mapped,
    _mapped,
    *DERIVATIVES,
    lambda f, _: jax.checkpoint(f),
    lambda f, _: jax.jit(f),
]


@pytest.mark.usefixtures("x64")
@each("case", CASES)
def test_stacks_of_transformations(kernels, case):
    draw = random.Random(case.name)
    in_scan = draw.random() < 0.3
    stack = draw.sample(TRANSFORMATIONS, 3)

    def stacked(function):
        same_draws = copy.copy(draw)
        if in_scan:
            function = scanned(function)
        for transform in stack:
            function = transform(function, same_draws)
        return function

    args, ours = case.arguments(), stacked(kernels.bind(case.ours))
    is_second_order = set(DERIVATIVES) <= set(stack)  # Plain JAX may serve all of it.
    got = jax.jit(ours)(*args) if is_second_order else kernels.run(ours, *args)
    assert_trees_close(got, jax.jit(stacked(case.textbook))(*args))
