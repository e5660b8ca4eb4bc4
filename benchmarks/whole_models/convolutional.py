"""Convolutional networks."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from .parts import mean_square, optax_loss


class ResNet(nn.Module):
    """Bottleneck blocks, with stock BatchNorm."""

    stages: tuple[int, ...]
    filters: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, labels: Array) -> Array:
        def normed_conv(x: Array, filters: int, size: int, stride: int = 1) -> Array:
            x = nn.Conv(filters, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
            return nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=self.dtype)(x)

        x = nn.max_pool(nn.relu(normed_conv(x, self.filters, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate(self.stages):
            for block in range(blocks):
                filters, stride = self.filters << stage, 2 if stage and not block else 1
                shortcut = x if block else normed_conv(x, 4 * filters, 1, stride)
                y = nn.relu(normed_conv(x, filters, 1))
                y = nn.relu(normed_conv(y, filters, 3, stride))
                x = nn.relu(shortcut + normed_conv(y, 4 * filters, 1))
        return optax_loss(nn.Dense(1000, dtype=self.dtype)(x.mean((1, 2))), labels)


class UNet(nn.Module):
    """A diffusion UNet's residual blocks, with stock GroupNorm and a time embedding."""

    widths: tuple[int, ...]
    groups: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, time: Array) -> Array:
        conv = partial(nn.Conv, dtype=self.dtype)

        def norm(x: Array) -> Array:
            return nn.swish(nn.GroupNorm(self.groups, epsilon=1e-5, dtype=self.dtype)(x))

        def block(x: Array, width: int) -> Array:
            h = conv(width, (3, 3))(norm(x))
            h += nn.Dense(width, dtype=self.dtype)(nn.swish(time))[:, None, None]
            h = conv(width, (3, 3))(norm(h))
            return h + (x if x.shape[-1] == width else conv(width, (1, 1))(x))

        x, skips = conv(self.widths[0], (3, 3))(x), []
        for width in self.widths:
            skips.append(block(block(x, width), width))
            x = conv(width, (3, 3), 2)(skips[-1])
        for width in self.widths[::-1]:
            x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1)
            x = block(block(x, width), width)
        return mean_square(conv(4, (3, 3))(norm(x)))
