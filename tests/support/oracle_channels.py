"""The checks of the norms over channels, against the textbook norm of oracle_norm.py."""

import dataclasses

import jax
import numpy as np
from harness import (
    F32,
    assert_summed_gradient,
    assert_within,
    gradient_bound,
    normal,
    real_type,
    result_bound,
    wide,
)
from oracle_norm import Norm, activate, check_stats, cotangent_for

import jaxnorm


@dataclasses.dataclass
class Images:
    name: str
    arrays: dict  # x, and any of scale, bias, shortcut and stats.
    options: dict

    @classmethod
    def draw(
        cls,
        name,
        shape,
        dtype=F32,
        /,
        affine=True,
        per_sample=False,
        shortcut=False,
        given=False,
        parameter_type=None,
        **options,
    ):
        axis = options.get("channel_axis", -1) % len(shape)
        channels, real = shape[axis], real_type(dtype)
        # Channels whose means lie on both sides of their standard deviation.
        means = normal([channels if a == axis else 1 for a in range(len(shape))], float, 1, std=2)
        arrays = {"x": (normal(shape, float, std=2) + means).astype(dtype)}
        own = (*shape[: options.get("batch_dims", 1) * per_sample], channels)
        if affine:
            arrays |= {
                "scale": normal(own, parameter_type or real, 2, 1, 0.5),
                "bias": normal(own, parameter_type or real, 3, 0, 0.5),
            }
        if shortcut:
            arrays["shortcut"] = normal(shape, dtype if shortcut is True else shortcut, 5)
        if given:
            arrays["stats"] = jaxnorm.Stats(
                normal(channels, real, 6), normal(channels, real, 7) ** 2
            )
        return cls(name, arrays, options)

    def with_x(self, x):
        return dataclasses.replace(
            self, arrays=self.arrays | {"x": x.astype(self.arrays["x"].dtype)}
        )


class Grouped:
    """A problem's arrays as (*batch, groups, values)-like views with one more axis, for members."""

    def __init__(self, problem):
        x, options = problem.arrays["x"], problem.options
        self.axis = options.get("channel_axis", -1) % x.ndim
        self.batch = 0 if problem.name == "batch_norm" else options.get("batch_dims", 1)
        self.rank, self.groups = x.ndim, options.get("num_groups", x.shape[self.axis])
        self.axes = tuple(a for a in range(self.batch, x.ndim + 1) if a != self.axis)

    def full(self, array):
        shape = array.shape
        return array.reshape(
            *shape[: self.axis],
            self.groups,
            shape[self.axis] // self.groups,
            *shape[self.axis + 1 :],
        )

    def per_channel(self, array):
        if array is None:
            return None
        own = (*range(array.ndim - 1), self.axis)
        return self.full(np.expand_dims(array, [a for a in range(self.rank) if a not in own]))


def check_channels(backend, *problems):
    """Checks y, the statistics and every gradient. The problems share one compiled program."""

    def run(problem, arrays, dy):
        function = backend.bind(getattr(jaxnorm, problem.name))
        y, pull_back, stats = jax.vjp(
            lambda a: function(**a, return_stats=True, **problem.options), arrays, has_aux=True
        )
        return y, stats, *pull_back(dy)

    wants = [*map(textbook, problems)]
    dys = [
        cotangent_for(want, p.options.get("dtype", p.arrays["x"].dtype), p.options).reshape(
            p.arrays["x"].shape
        )
        for p, want in zip(problems, wants, strict=True)
    ]
    results = backend.run(lambda *a: [*map(run, problems, *a)], [p.arrays for p in problems], dys)
    for problem, want, dy, result in zip(problems, wants, dys, results, strict=True):
        compare(problem, want, dy, *result)


@np.errstate(all="ignore")
def textbook(problem):
    view, arrays = Grouped(problem), problem.arrays
    scale, bias = (view.per_channel(arrays.get(name)) for name in ("scale", "bias"))
    addend = (0 if bias is None else wide(bias)) + wide(
        view.full(arrays.get("shortcut", 0 * np.zeros_like(arrays["x"])))
    )
    want = Norm(True, view.full(arrays["x"]), scale, addend, view.axes, **problem.options)
    if "stats" in arrays:
        mean, var = (wide(view.per_channel(a)) for a in arrays["stats"][:2])
        want.rstd = 1 / np.sqrt(var + problem.options.get("epsilon", 1e-5))
        want.normalised = (wide(view.full(arrays["x"])) - mean) * want.rstd
        want.z = want.normalised * want.factor + addend
        want.y, want.slope = activate(problem.options.get("activation"), want.z)
        want.y_terms = np.abs(want.z) + np.abs(addend)
    return want


@np.errstate(all="ignore")
def compare(problem, want, dy, y, stats, gradients):
    view, arrays = Grouped(problem), problem.arrays
    dtype, real = arrays["x"].dtype, real_type(arrays["x"].dtype)
    assert y.dtype == dy.dtype
    assert_within(
        view.full(y),
        want.y,
        max(result_bound(y.dtype), result_bound(real)),
        view.axes,
        want.y_terms,
        "y",
    )
    dx, terms, dscale, dz = want.backward(view.full(dy))
    summed = {
        "scale": (gradients.get("scale"), arrays.get("scale"), dscale),
        "bias": (gradients.get("bias"), arrays.get("bias"), dz),
    }
    if "stats" in arrays:
        dx = dz * want.factor * want.rstd
        for i, each in enumerate((-dx, -dx * want.normalised * want.rstd / 2)):
            summed[i] = gradients["stats"][i], arrays["stats"][i], each
    else:
        check_stats(stats, want, real)
    assert gradients["x"].dtype == dtype
    assert_within(view.full(gradients["x"]), dx, gradient_bound(dtype), view.axes, terms, "dx")
    for name, (got, like, each) in summed.items():
        if like is not None:
            assert_summed_gradient(
                view.per_channel(got),
                each,
                view.per_channel(like),
                gradient_bound(real),
                f"d{name}",
            )
    if "shortcut" in arrays:
        kind = arrays["shortcut"].dtype
        assert gradients["shortcut"].dtype == kind
        assert_within(
            view.full(gradients["shortcut"]),
            dz,
            gradient_bound(kind),
            view.axes,
            np.abs(wide(view.full(dy))),
            "dshortcut",
        )
