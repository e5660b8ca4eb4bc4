"""Every norm layer of every framework, over its options."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from frameworks import DRIVERS, modules_of
from harness import BF16, F16, F32, F64, normal

C64, I32 = np.dtype("complex64"), np.dtype("int32")
IMAGE, SEQUENCE = (4, 3, 5, 6), (4, 3, 6)


@dataclasses.dataclass(frozen=True)
class Case:
    framework: str
    layer: str
    options: dict
    op: str  # What `explain` lists last. For the framework's own code, part of the reason.
    shape: tuple = IMAGE
    dtype: np.dtype = F32
    call: dict = dataclasses.field(default_factory=dict)
    axis_name: str | None = None
    transposes: bool = False  # Inside the function, for axes that no kernel takes in place.

    def __str__(self):
        def show(value):
            return getattr(value, "shape", None) or getattr(value, "__name__", value)

        settings = (f"{k}={show(v)}" for k, v in (self.options | self.call).items())
        return "-".join([self.framework, self.layer, str(self.dtype), *settings])

    def drivers(self, **ours_only):
        stock, ours = (getattr(module, self.layer) for module in modules_of(self.framework))
        driver = DRIVERS[self.framework]
        return (
            driver(stock, self.options, self.axis_name),
            driver(ours, self.options | ours_only, self.axis_name),
        )

    def input(self, seed=0):
        x = normal(self.shape, F64, seed, mean=0.5, std=2.0)
        return jnp.asarray(x + 1j * x[::-1] if self.dtype == C64 else x, self.dtype)


def flax_case(framework, layer, op, features=6, shape=IMAGE, dtype_of_x=F32, call=None, mapped=None,
          transposes=False, **options):  # fmt: skip
    if framework == "nnx":
        options = {"num_features": features} | options
    if layer == "BatchNorm" and not call:
        options = {"use_running_average": False} | options
    return Case(framework, layer, options, op, shape, dtype_of_x, call or {}, mapped, transposes)


def _flax_cases(framework):
    def case(*arguments, **options):
        return flax_case(framework, *arguments, **options)

    noise = jax.nn.initializers.normal(1.0)
    two_passes = {"use_fast_variance": False}  # Over three values, the other way is too inexact.
    return [
        case("LayerNorm", "layer_norm"),
        case("LayerNorm", "layer_norm", dtype_of_x=BF16),
        case("LayerNorm", "layer_norm", dtype=BF16, epsilon=0.5, use_fast_variance=False),
        case("LayerNorm", "layer_norm", dtype_of_x=F16, param_dtype=F16, use_bias=False),
        case("LayerNorm", "layer_norm", dtype_of_x=BF16, use_bias=False, use_scale=False),
        case("LayerNorm", "layer_norm", dtype_of_x=I32, scale_init=noise, bias_init=noise),
        case("LayerNorm", "layer_norm", dtype_of_x=F64),
        case("LayerNorm", "layer_norm", 3, reduction_axes=1, feature_axes=1, **two_passes),
        case("LayerNorm", "layer_norm", 30, reduction_axes=(-1, 2), feature_axes=(2, 3)),
        case("LayerNorm", "layer_norm", 30, feature_axes=(-2, -1)),
        case("LayerNorm", "group_norm", reduction_axes=(1, 2, 3)),
        case("LayerNorm", "instance_norm", 3, reduction_axes=(0, 2, 3), feature_axes=1),
        case("LayerNorm", "layer_norm", reduction_axes=(1, 3), transposes=True),
        case("RMSNorm", "rms_norm"),
        case("RMSNorm", "rms_norm", dtype_of_x=BF16, dtype=BF16, use_scale=False),
        case("RMSNorm", "rms_norm", reduction_axes=(2, 3), epsilon=0.5),
        case("GroupNorm", "group_norm", num_groups=2),
        case("GroupNorm", "group_norm", shape=(4, 6), num_groups=None, group_size=3),
        case("GroupNorm", "group_norm", dtype_of_x=BF16, num_groups=3, use_scale=False),
        case("GroupNorm", "layer_norm", num_groups=2, reduction_axes=(0, 2, 3), transposes=True),
        case("InstanceNorm", "instance_norm"),
        case("InstanceNorm", "instance_norm", 3, dtype_of_x=BF16, dtype=BF16, feature_axes=1),
        case("InstanceNorm", "instance_norm", 30, feature_axes=(2, 3), **two_passes),
        case("InstanceNorm", "instance_norm", shape=(4, 6), epsilon=0.5),
        case("BatchNorm", "batch_norm"),
        case("BatchNorm", "batch_norm", 3, axis=1, momentum=0.5, use_scale=False),
        case("BatchNorm", "batch_norm", dtype_of_x=BF16, param_dtype=BF16, shape=(16, 6)),
        case("BatchNorm", "batch_norm", dtype=BF16, use_bias=False),
        case("BatchNorm", "batch_norm", use_running_average=True),
        case("BatchNorm", "batch_norm", call={"use_running_average": True, "mask": _MASK}),
        case("BatchNorm", "batch_norm", mapped="batch", axis_name="batch", momentum=0.5),
    ]


def _flax_fallbacks(framework):
    def case(*arguments, **options):
        return flax_case(framework, *arguments, **options)

    mask = {"mask": _MASK}
    return [
        *(case(layer, "mask", call=mask) for layer in ("LayerNorm", "RMSNorm", "InstanceNorm")),
        case("GroupNorm", "mask", call=mask, num_groups=2),
        case("BatchNorm", "mask", call=mask | {"use_running_average": False}),
        case("LayerNorm", "complex64", dtype_of_x=C64),
        case("RMSNorm", "complex64", dtype=C64),
        case("LayerNorm", "axis_name", mapped="batch", axis_name="batch"),
    ]


def haiku_case(
    layer, op, shape=IMAGE, dtype=F32, call=None, mapped=None, transposes=False, **options
):
    if layer != "RMSNorm":
        options = {"create_scale": True, "create_offset": True} | options
    if layer == "BatchNorm":
        options, call = {"decay_rate": 0.75} | options, {"is_training": True} | (call or {})
    return Case("haiku", layer, options, op, shape, dtype, call or {}, mapped, transposes)


def _given(*shape, dtype=F32):
    call = {"scale": normal(shape, dtype, 1), "offset": normal(shape, dtype, 2)}
    return {"create_scale": False, "create_offset": False, "call": call}


def equinox_case(layer, op, shape_of_x=IMAGE, dtype_of_x=F32, call=None, **options):
    if layer == "BatchNorm":
        options = {"input_size": shape_of_x[1], "axis_name": "batch", "momentum": 0.75} | options
    return Case("equinox", layer, options, op, shape_of_x, dtype_of_x, call or {})


_MASK = np.arange(np.prod(IMAGE)).reshape(IMAGE) % 7 > 0
_FIRST = (4, 6, 3, 5)

ON_KERNELS = [
    *_flax_cases("linen"),
    flax_case("linen", "GroupNorm", "group_norm", num_groups=2, reduction_axes=(2, 3)),
    flax_case("linen", "GroupNorm", "group_norm", num_groups=2, reduction_axes=(0, 1, 2, 3)),
    flax_case("linen", "BatchNorm", "batch_norm", axis=(2, 3)),
    flax_case("linen", "LayerNorm", "layer_norm", param_dtype=C64),
    flax_case("linen", "LayerNorm", "layer_norm", dtype_of_x=BF16, force_float32_reductions=False),
    flax_case("linen", "BatchNorm", "batch_norm", dtype_of_x=BF16, param_dtype=BF16,
          force_float32_reductions=False),
    *_flax_cases("nnx"),
    haiku_case("LayerNorm", "layer_norm", axis=-1),
    haiku_case("LayerNorm", "layer_norm", dtype=BF16, axis=-1, eps=0.5, use_fast_variance=True),
    haiku_case("LayerNorm", "layer_norm", axis=1, param_axis=1, create_offset=False),
    haiku_case("LayerNorm", "layer_norm", axis=slice(2, None), param_axis=(2, 3)),
    haiku_case("LayerNorm", "group_norm", axis=(1, 2, 3)),
    haiku_case("LayerNorm", "layer_norm", dtype=BF16, axis=-1, **_given(4, 1, 1, 6)),
    haiku_case("LayerNorm", "layer_norm", (3, 6), axis=-1, **_given(2, 1, 6)),
    haiku_case("InstanceNorm", "instance_norm"),
    haiku_case("InstanceNorm", "instance_norm", data_format="NCHW"),
    haiku_case("InstanceNorm", "instance_norm", **_given(4, 1, 1, 6)),
    haiku_case("RMSNorm", "rms_norm", axis=-1),
    haiku_case("RMSNorm", "rms_norm", dtype=F16, axis=slice(2, None), create_scale=False),
    haiku_case("RMSNorm", "rms_norm", axis=1, param_axis=1, eps=0.5),
    haiku_case("GroupNorm", "group_norm", groups=2),
    haiku_case("GroupNorm", "group_norm", _FIRST, BF16, groups=3, data_format="NCHW"),
    haiku_case("GroupNorm", "group_norm", groups=2, axis=(2, 3), create_scale=False),
    haiku_case("GroupNorm", "instance_norm", groups=2, axis=(1, 2)),
    haiku_case("GroupNorm", "layer_norm", _FIRST, groups=2, axis=1, data_format="NCHW"),
    haiku_case("GroupNorm", "group_norm", groups=2, **_given(4, 1, 1, 6)),
    haiku_case("GroupNorm", "group_norm", groups=2, **_given(*IMAGE)),
    haiku_case("BatchNorm", "batch_norm"),
    haiku_case("BatchNorm", "batch_norm", dtype=BF16, data_format="NCHW", create_offset=False),
    haiku_case("BatchNorm", "batch_norm", axis=(0, 1)),
    haiku_case("BatchNorm", "batch_norm", axis=(0, 1, -2)),
    haiku_case("BatchNorm", "batch_norm", call={"is_training": False}),
    haiku_case("BatchNorm", "batch_norm", call={"is_training": False, "test_local_stats": True}),
    haiku_case("BatchNorm", "batch_norm", **_given(4, 1, 1, 6)),
    haiku_case("BatchNorm", "batch_norm", mapped="batch", cross_replica_axis="batch"),
    equinox_case("LayerNorm", "layer_norm", (4, 6), shape=6),
    equinox_case("LayerNorm", "layer_norm", SEQUENCE, BF16, shape=(3, 6), eps=0.5, use_bias=False),
    equinox_case("LayerNorm", "layer_norm", (4, 6), shape=6, dtype=BF16, use_weight=False),
    equinox_case("RMSNorm", "rms_norm", (4, 6), shape=6),
    equinox_case("RMSNorm", "rms_norm", SEQUENCE, F16, shape=(3, 6), use_weight=False),
    equinox_case("GroupNorm", "group_norm", _FIRST, groups=2, channels=6),
    equinox_case("GroupNorm", "group_norm", (4, 6), BF16, groups=2, channels=6, eps=0.5),
    equinox_case("GroupNorm", "group_norm", _FIRST, groups=3, channelwise_affine=False),
    equinox_case("BatchNorm", "batch_norm", mode="batch"),
    equinox_case("BatchNorm", "batch_norm", dtype_of_x=BF16, mode="batch"),
    equinox_case("BatchNorm", "batch_norm", (16, 6), BF16, mode="batch", dtype=BF16),
    equinox_case("BatchNorm", "batch_norm", mode="batch", inference=True),
    equinox_case("BatchNorm", "batch_norm", mode="ema"),
    equinox_case("BatchNorm", "batch_norm", (16, 6), mode="ema", channelwise_affine=False),
    equinox_case("BatchNorm", "batch_norm", mode="ema", call={"inference": True}),
]  # fmt: skip

ON_STOCK_CODE = [
    *_flax_fallbacks("linen"),
    flax_case("linen", "BatchNorm", "not adjacent", axis=(1, 3)),
    *_flax_fallbacks("nnx"),
    flax_case("nnx", "GroupNorm", "mixes up", num_groups=2, reduction_axes=(2, 3)),
    haiku_case("LayerNorm", "complex64", dtype=C64, axis=-1),
    haiku_case("RMSNorm", "complex64", dtype=C64, axis=-1),
    haiku_case("GroupNorm", "complex64", dtype=C64, groups=2),
    haiku_case("BatchNorm", "not adjacent", axis=(0, 2)),
    equinox_case("LayerNorm", "complex64", (4, 6), C64, shape=6),
    equinox_case("RMSNorm", "int32", (4, 6), I32, shape=6),
    equinox_case("GroupNorm", "complex64", _FIRST, C64, groups=2, channels=6),
    equinox_case("BatchNorm", "complex", dtype_of_x=C64, dtype=C64, mode="batch", inference=True),
]

# One for each class.
USUAL = [*{(case.framework, case.layer): case for case in reversed(ON_KERNELS)}.values()]
