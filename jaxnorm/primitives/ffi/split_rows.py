"""The calls for one device's part of rows that continue on other devices.

A kernel reduces a row to a *summary* once or twice. Here it stops after each, the devices merge
theirs, and the next call goes on from the merged ones. common/row_summaries.h is the other side.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from ..axes import Rows, arithmetic_type
from ..call import Arrays, Call, Signature, Summary

_SUMMARY_SIZE = 8


def launch(
    run: Callable[..., Sequence[Array]],
    signature: Signature,
    call: Call,
    rows: Rows,
    operands: Arrays,
    wanted: Mapping[str, ShapeDtypeStruct],
    attributes: Mapping[str, Any],
) -> list[Array]:
    """`run` makes one custom call. All arrays are collapsed as it needs them."""
    assert signature.merges
    first = next(iter(operands.values()))
    place = ShapeDtypeStruct((*first.shape[:-1], _SUMMARY_SIZE), arithmetic_type(first.dtype))
    attributes = {**attributes, "whole_width": np.int64(rows.width())}
    # A kernel chooses its code by the results, so a call that stops early names them too.
    unwritten = {} if signature.finish else wanted
    given, summary = dict(operands), Summary()
    for index, merge in enumerate(signature.merges(call)):
        *_, own = run(given, {**unwritten, "summary": place}, attributes=attributes)
        summary = merge(rows, jnp.split(own, _SUMMARY_SIZE, -1), call, operands)
        unused = [jnp.zeros_like(summary[0])] * (_SUMMARY_SIZE - len(summary))
        given[f"merged{index}"] = jnp.concatenate([*summary, *unused], -1)

    results = signature.finish(rows, summary, call, operands) if signature.finish else {}
    if rest := {name: like for name, like in wanted.items() if name not in results}:
        written = run(given, rest, attributes=attributes, overwrites=signature.overwrites)
        results |= dict(zip(rest, written, strict=True))
    return [results[name] for name in wanted]
