"""ResNet-18 in Flax Linen, with the stock batch norm and with jaxnorm's, which includes the ReLU.

Classifies a photograph, then trains on crops of it for a few steps. The model is
timm/resnet18.a1_in1k by Ross Wightman (Apache 2.0). The photograph, of Grace Hopper by the US Navy,
comes with Matplotlib.
"""

import re
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from comparison import show_calls, show_difference, show_pair
from flax.traverse_util import unflatten_dict
from jax import Array
from matplotlib import cbook, image
from pretrained import load_weights

from jaxnorm.layers.linen import BatchNorm

MODEL = "timm/resnet18.a1_in1k"
STEPS, CROP = 3, 96


class ResNet18(nn.Module):
    """The modules have the checkpoint's names."""

    fused: bool

    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        def conv(name: str, x: Array, channels: int, size: int, stride: int = 1) -> Array:
            return nn.Conv(channels, (size, size), stride, size // 2, use_bias=False, name=name)(x)

        def norm(name: str, x: Array, relu: bool = False) -> Array:
            if self.fused:
                activation = "relu" if relu else None
                return BatchNorm(not training, momentum=0.9, activation=activation, name=name)(x)
            x = nn.BatchNorm(not training, momentum=0.9, name=name)(x)
            return nn.relu(x) if relu else x

        x = norm("bn1", conv("conv1", x, 64, 7, 2), relu=True)
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, block in np.ndindex(4, 2):
            name, channels = f"layer{stage + 1}.{block}.", 64 << stage
            stride = 1 if channels == x.shape[-1] else 2
            y = norm(name + "bn1", conv(name + "conv1", x, channels, 3, stride), relu=True)
            y = norm(name + "bn2", conv(name + "conv2", y, channels, 3))
            if stride > 1:
                x = norm(name + "downsample.1", conv(name + "downsample.0", x, channels, 1, stride))
            x = nn.relu(x + y)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def load() -> dict[str, Any]:
    """One set of variables serves both models."""
    variables = {}
    for full_name, value in load_weights(MODEL).items():
        module, kind = full_name.rsplit(".", 1)
        if statistic := re.fullmatch("running_(mean|var)", kind):
            variables["batch_stats", module, statistic[1]] = value
        elif value.ndim > 1:  # PyTorch puts the output and input channels first.
            variables["params", module, "kernel"] = np.moveaxis(value, (0, 1), (-1, -2))
        elif value.ndim:
            variables["params", module, "scale" if kind == "weight" else kind] = value
    return jax.tree.map(jnp.asarray, unflatten_dict(variables))


def photograph() -> Array:
    pixels = image.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    square = jax.image.resize(pixels[44:556] / 255, (224, 224, 3), "cubic")
    return (square - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225])


@partial(jax.jit, static_argnums=0)
def train_step(model: ResNet18, variables: Any, images: Array) -> tuple[Any, Array]:
    def loss_of(params: Any) -> tuple[Array, Any]:
        logits, state = model.apply(
            variables | {"params": params}, images, True, mutable="batch_stats"
        )
        labels = jnp.arange(len(images))  # Each crop is a class of its own.
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

    (loss, state), gradients = jax.value_and_grad(loss_of, has_aux=True)(variables["params"])
    params = jax.tree.map(lambda p, g: p - 1e-3 * g, variables["params"], gradients)
    return {"params": params, **state}, loss


def main() -> None:
    variables, picture = load(), photograph()
    models = ResNet18(fused=False), ResNet18(fused=True)

    stock, ours = (
        jax.jit(model.apply, static_argnums=2)(variables, picture[None], False) for model in models
    )
    print("Among ImageNet's classes, 457 is a bow tie and 652 a military uniform.")
    for rank in (1, 2, 3):
        show_pair(f"guess {rank}", stock[0].argsort()[-rank], ours[0].argsort()[-rank])
    show_difference("logits", stock, ours)

    crops = jnp.stack([picture[y : y + CROP, x : x + CROP] for y in (32, 128) for x in (32, 96)])
    stock = ours = variables
    for step in range(1, STEPS + 1):
        stock, stock_loss = train_step(models[0], stock, crops)
        ours, our_loss = train_step(models[1], ours, crops)
        show_pair(f"loss at step {step}", stock_loss, our_loss)
    show_difference("running statistics", stock["batch_stats"], ours["batch_stats"])
    show_calls("a training step", train_step, models[1], variables, crops)


if __name__ == "__main__":
    main()
