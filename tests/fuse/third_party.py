"""Other people's models, unchanged, at tiny sizes and with random weights.

Only `make test-third-party` collects this file, since it installs the libraries. Nothing skips.
"""

import re
from collections import Counter
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fusing import IMAGE, assert_close, is_float, native, normal, quickly, sites

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TOKENS = np.random.default_rng(0).integers(1, 50, (2, 16))
PRESENT = (np.arange(16) < np.array([[16], [9]])).astype(np.int32)


def random_like(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: (normal(*leaf.shape, rng=rng) - 0.5) * 0.3, shapes)


def roots_of_arrays(fn, *args):
    """Every norm in XLA has one. Attention takes the root of a scalar."""
    return re.findall(r"stablehlo\.r?sqrt .*tensor<\d", jax.jit(fn).lower(*args).as_text())


def prove(kernels, loss, parameters, expected):
    """`loss` gives a number and its new state."""
    assert roots_of_arrays(loss, parameters)
    found = sites(loss, parameters)
    assert not [label for label in found if "[" in label]
    assert Counter(label.partition(":")[0] for label in found) == expected
    assert not roots_of_arrays(native(loss), parameters)
    ours, stock = (quickly(jax.value_and_grad(f, has_aux=True)) for f in (native(loss), loss))
    got, want = kernels.watch(lambda: ours(parameters)), stock(parameters)
    assert_close(got[0], want[0], 1e-5)
    # Some gradients are 0 but for rounding, as that of the keys' bias.
    largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(want[1]))
    assert_close(got[1], want[1], floor=largest / 100)


SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TRANSFORMERS = {
    "bert": (
        "FlaxBertForMaskedLM",
        {"intermediate_size": 64},
        {"layer_norm": 1, "add_layer_norm": 3, "softmax": 1, "bias_act_dropout": 2},
    ),
    "gpt2": (
        "FlaxGPT2LMHeadModel",
        {"n_positions": 16},
        {"layer_norm": 1, "add_layer_norm": 2, "softmax": 1, "bias_act_dropout": 1},
    ),
    "llama": (
        "FlaxLlamaForCausalLM",
        {"intermediate_size": 64, "max_position_embeddings": 64},
        {"rms_norm": 1, "add_rms_norm": 2, "softmax": 1, "gated_activation": 1},
    ),
    "t5": (
        "FlaxT5ForConditionalGeneration",
        {"d_kv": 16, "d_ff": 64, "num_layers": 1},
        {"rms_norm": 2, "add_rms_norm": 5, "softmax": 3},
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(kernels, monkeypatch, name):
    class_name, sizes, expected = TRANSFORMERS[name]
    model_class = getattr(
        import_module(f"transformers.models.{name}.modeling_flax_{name}"), class_name
    )
    inputs = {"attention_mask": PRESENT, "train": True, "dropout_rng": jax.random.key(0)}
    if name == "t5":
        inputs["decoder_input_ids"] = TOKENS
        clip = jnp.clip  # T5 uses a keyword that JAX has dropped.
        monkeypatch.setattr(
            jnp, "clip", lambda x, min=None, max=None, a_max=None: clip(x, min, a_max or max)
        )
    model = model_class(model_class.config_class(**SIZES, **sizes), _do_init=False)

    def loss(parameters):
        logits = model(TOKENS, params=parameters, **inputs).logits
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS)
        return losses.mean(where=PRESENT > 0), ()

    prove(
        kernels, loss, random_like(model.params_shape_tree), expected | {"linear_cross_entropy": 1}
    )


def test_diffusers(kernels):
    model = import_module("diffusers.models.unets.unet_2d_condition_flax").FlaxUNet2DConditionModel(
        sample_size=4,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        block_out_channels=(64,),
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=8,
    )
    latents, text = normal(2, 4, 4, 4), normal(2, 8, 8)

    def loss(parameters):
        noise = model.apply({"params": parameters}, latents, jnp.array([3, 70]), text).sample
        return jnp.square(noise - latents).mean(), ()

    shapes = jax.eval_shape(model.init_weights, jax.random.key(0))
    norms = {"group_norm": 12, "layer_norm": 1, "add_layer_norm": 2}
    others = {"softmax": 2, "bias_act_dropout": 1, "gated_activation": 1}
    prove(kernels, loss, random_like(shapes), norms | others)


def test_keras(kernels, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # It writes its settings there.
    keras = import_module("keras")
    layers = keras.layers
    x = inputs = keras.Input(IMAGE.shape[1:])
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(8, 1)(x)))
    x = layers.Activation("silu")(layers.GroupNormalization(2)(x))
    x = layers.Reshape((16, 8))(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x))
    x = layers.RMSNormalization()(layers.Dense(8)(layers.Dense(8, activation="gelu")(x)))
    model = keras.Model(inputs, layers.Dense(50)(x))
    state = [variable.value for variable in model.non_trainable_variables]

    def loss(parameters):
        logits, new_state = model.stateless_call(parameters, state, IMAGE, training=True)
        losses = keras.losses.sparse_categorical_crossentropy(TOKENS, logits, from_logits=True)
        return losses.mean(), [*filter(is_float, new_state)]

    norms = ["batch_norm", "group_norm", "add_layer_norm", "rms_norm"]
    expected = Counter([*norms, "softmax", "bias_act_dropout", "linear_cross_entropy"])
    prove(kernels, loss, random_like([v.value for v in model.trainable_variables]), expected)
