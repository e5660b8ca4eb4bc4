import jax
import pytest

pytest.register_assert_rewrite("fusing")

import fusing  # noqa: E402


@pytest.fixture(autouse=True)
def _settings():
    """The programs here are users' own, and rely on JAX's default promotion."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("float32"),  # A GPU's default would magnify the rounding.
    ):
        yield


@pytest.fixture
def check(kernels):
    return lambda *args, **kwargs: fusing.check(kernels, *args, **kwargs)
