"""Where the user wrote a call, and what its kernel takes in: two columns of `explain`."""

import os
import re
from collections.abc import Sequence
from typing import Any

from .primitives.record import Entry

_FRAME = re.compile(r'"([^"]+)":(\d+):\d+')
_JAXNORM = os.path.dirname(__file__) + os.sep
_FRAMEWORK = re.compile(r"/(flax/(linen|nnx|core)|haiku/_src|equinox|keras/src|optax)/")

# Operands, in the order in which kernels apply them, under the names of the public arguments.
_OPERANDS = {
    "packed": "packed",
    "x_bias": "x_bias",
    "up_bias": "up_bias",
    "x_scale": "x_scale",
    "key": "dropout",
    "gate": "gate",
    "residual": "residual",
    "scale": "scale",
    "bias": "bias",
    "where": "where",
    "last_key": "causal",
    "shortcut": "shortcut",
    "dsquare": "z_loss",
}
_OPTIONS = ("gate_first", "soft_labels", "soft_cap", "smoothing", "quantize")


def source_of(locations: Sequence[Any]) -> str:
    """The innermost line that is neither jaxnorm's nor, if there is a choice, a framework's."""
    frames = [frame for location in locations for frame in _FRAME.findall(str(location))]
    others = [f"{file}:{line}" for file, line in frames if not file.startswith(_JAXNORM)]
    return min(others, key=lambda place: bool(_FRAMEWORK.search(place)), default="")


def neighbors_in(entry: Entry) -> str:
    if entry.call is None:
        return ""
    call = entry.call
    # A backward kernel shows some neighbours only by their gradients.
    names = {*call.operands, *(slot.name.removeprefix("d") for slot in call.results)}
    options = _flattened(call.options)
    if options.get("fixed_scale", 1) != 1:
        names.add("scale")
    if entry.op.startswith(("add_", "sandwich")):
        names.add("residual")
    if entry.op.startswith("bias_act") and "x_bias" in names:
        names ^= {"x_bias", "bias"}
    words = [word for name, word in _OPERANDS.items() if name in names]
    words += filter(None, map(options.get, ("activation", "gate_activation")))
    words += [name for name in _OPTIONS if options.get(name)]
    return ", ".join(word for word in words if word != entry.op.removesuffix("_backward"))


def _flattened(options: Any) -> dict[str, Any]:
    """A fusion's options include those of its parts."""
    fields = options._asdict()
    for part in ("dropout", "norm", "loss"):
        fields |= fields[part]._asdict() if part in fields else {}
    return fields
