"""The whole steps that are benchmarked compute the same on jaxnorm as on plain JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from harness import each

import jaxnorm
from benchmarks import inputs, models, steps

SMALL = {"BERT": (2, 64, 64), "Llama": (1, 8, 128), "UNet": (2, 4, 4, 64), "ResNet": (2, 4, 4, 16)}


@each("name", SMALL)
def test_both_forms_of_a_model_agree(cpu, name):
    model, shape = models.MODELS[name], SMALL[name]
    blocks = [models.draw_weights(model.shapes(shape[-1]), jnp.float32, 0)]
    with jax.numpy_rank_promotion("allow"):
        args = (blocks, *inputs.draw(("activation", "key"), shape, jnp.float32))
        ours, plain = (partial(model.loss, ops) for ops in (models.OURS, model.plain_forms[0]))
        assert {row.implementation for row in jaxnorm.explain(ours, *args)} == {"cpu"}
        assert not list(jaxnorm.explain(plain, *args))
        tolerance = 0.02 if name == "BERT" else 1e-5  # The masks differ.
        np.testing.assert_allclose(jax.jit(ours)(*args), jax.jit(plain)(*args), rtol=tolerance)


def test_a_step_is_timed_and_tabled():
    with jax.numpy_rank_promotion("allow"):
        row = steps.train("UNet", models.MODELS["UNet"], SMALL["UNet"], jnp.float32)
    speed_up = row["plain"]["seconds"] / row["jaxnorm"]["seconds"]
    assert f"| {speed_up:.2f} " in steps.table([row])
