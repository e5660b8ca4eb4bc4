"""The calls for one device's part of rows that continue on other devices.

A kernel reduces a row to a *summary* once or twice. Here it stops after each, the devices merge
theirs, and the next call goes on from the merged ones. common/row_summaries.h is the other side.
"""

import functools
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from ..axes import Rows, arithmetic_type
from ..call import Arrays, Call, Signature, Summary

_SUMMARY_SIZE = 8


def launch(
    run: Callable[..., Arrays],
    signature: Signature,
    call: Call,
    rows: Rows,
    operands: Arrays,
    wanted: Mapping[str, ShapeDtypeStruct],
) -> Arrays:
    """`run` makes one custom call. All arrays are collapsed as it needs them."""
    assert signature.merges
    first = next(iter(operands.values()))
    place = ShapeDtypeStruct((*first.shape[:-1], _SUMMARY_SIZE), arithmetic_type(first.dtype))
    run = functools.partial(run, whole_width=np.int64(rows.width()))
    given, summary, results = dict(operands), Summary(), Arrays()

    def missing() -> dict[str, ShapeDtypeStruct]:
        return {name: like for name, like in wanted.items() if name not in results}

    for merge in signature.merges(call):
        # A kernel chooses its code by the results, so a call that stops early names them too.
        named = {} if signature.finish else missing()
        read = {name: array for name, array in given.items() if name not in signature.unsummarized}
        written = run(signature, call, read, {**named, "summary": place})
        summary = merge(rows, jnp.split(written["summary"], _SUMMARY_SIZE, -1), call, operands)
        if resumed := signature.resume(call, given, written):
            signature, call, given, results = resumed
        unused = [jnp.zeros_like(summary[0])] * (_SUMMARY_SIZE - len(summary))
        given["merged1" if "merged0" in given else "merged0"] = jnp.concatenate(
            [*summary, *unused], -1
        )

    if signature.finish:
        results = signature.finish(rows, summary, call, operands)
    return results | run(signature, call, given, missing()) if missing() else results
