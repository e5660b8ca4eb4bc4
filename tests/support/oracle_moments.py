"""The check of var_mean and std against NumPy's float64."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import assert_within, gradient_bound, real_type, result_bound, wide

import jaxnorm


@np.errstate(all="ignore")
def check_moments(backend, *problems):
    """Each problem is an array and its axes."""

    def run(axes, x):
        def moments(x):
            keywords = {"keepdims": True, "dtype": real_type(x.dtype)}
            return *backend.bind(jaxnorm.var_mean)(x, axes, **keywords), backend.bind(jaxnorm.std)(
                x, axes, **keywords
            )

        (var, mean, std), pull_back = jax.vjp(moments, x)
        one, zero = jnp.ones_like(var), jnp.zeros_like(var)
        return var, mean, std, *pull_back((one, one, zero)), *pull_back((zero, zero, one))

    results = backend.run(
        lambda xs: [*map(run, (axes for _, axes in problems), xs)], [x for x, _ in problems]
    )
    for (x, axes), (var, mean, std, dx, dx_of_std) in zip(problems, results, strict=True):
        bound, centre = result_bound(real_type(x.dtype)), wide(x).mean(axes, keepdims=True)
        centred = wide(x) - centre
        centred -= centred.mean(axes, keepdims=True)
        spread, size = np.sqrt((centred**2).mean(axes, keepdims=True)), x.size / var.size
        assert_within(
            var,
            np.where(spread**2 > np.finfo(var.dtype).max, np.inf, spread**2),
            bound,
            (),
            name="var",
        )
        assert_within(std, spread, bound, (), name="std")
        assert_within(mean, centre, bound, (), spread, "mean")
        assert_within(dx, (1 + 2 * centred) / size, gradient_bound(x.dtype), axes, 1 / size, "dx")
        assert_within(
            dx_of_std,
            np.where(spread > 0, centred / spread / size, 0),
            gradient_bound(x.dtype),
            axes,
            name="dx of std",
        )
