"""The residual block of a diffusion UNet in Equinox, with stock group norms and with jaxnorm's.

The block sees one image. Under `vmap` each norm, with its SiLU, is still one call for the batch.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from comparison import show_calls, show_difference, show_pair
from jax import Array

from jaxnorm.layers.equinox import GroupNorm

BATCH, CHANNELS, SIZE, GROUPS, TIME_WIDTH = 4, 64, 16, 32, 32


def norm_and_silu(fused: bool) -> Callable[[Array], Array]:
    if fused:
        return GroupNorm(GROUPS, CHANNELS, activation="silu")
    return eqx.nn.Sequential([eqx.nn.GroupNorm(GROUPS, CHANNELS), eqx.nn.Lambda(jax.nn.silu)])


class ResidualBlock(eqx.Module):
    norms: list[Callable[[Array], Array]]
    convs: list[eqx.nn.Conv2d]
    time: eqx.nn.Linear

    def __init__(self, fused: bool, key: Array) -> None:
        time_key, *keys = jax.random.split(key, 3)
        self.norms = [norm_and_silu(fused) for _ in keys]
        self.convs = [eqx.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, key=key) for key in keys]
        self.time = eqx.nn.Linear(TIME_WIDTH, CHANNELS, key=time_key)

    def __call__(self, x: Array, time: Array) -> Array:
        waves = jnp.sin(time * jnp.geomspace(1, 1000, TIME_WIDTH))
        hidden = self.convs[0](self.norms[0](x)) + self.time(waves)[:, None, None]
        return x + self.convs[1](self.norms[1](hidden))


@eqx.filter_jit
@eqx.filter_value_and_grad
def denoising_loss(block: ResidualBlock, images: Array, noise: Array, times: Array) -> Array:
    level = times[:, None, None, None]
    noisy = jnp.sqrt(1 - level) * images + jnp.sqrt(level) * noise
    return jnp.square(jax.vmap(block)(noisy, times) - noise).mean()


def main() -> None:
    images, noise = jax.random.normal(jax.random.key(0), (2, BATCH, CHANNELS, SIZE, SIZE))
    batch = images, noise, jnp.linspace(0.1, 0.9, BATCH)
    blocks = [ResidualBlock(fused, jax.random.key(1)) for fused in (False, True)]
    stock, ours = (denoising_loss(block, *batch) for block in blocks)
    show_pair("loss", stock[0], ours[0])
    show_difference("gradients", stock[1], ours[1])
    show_calls("the loss and its gradient", denoising_loss, blocks[1], *batch)


if __name__ == "__main__":
    main()
