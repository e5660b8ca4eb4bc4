"""The custom calls that a function makes, to inspect or to run with changes."""

import dataclasses
from unittest import mock

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class RawCall:
    target: str
    operands: tuple
    results: tuple
    attributes: dict

    def run(self, *arrays):
        call = jax.ffi.ffi_call(self.target, self.results)
        arrays = arrays or [np.zeros(aval.shape, aval.dtype) for aval in self.operands]
        return jax.block_until_ready(jax.jit(lambda *a: call(*a, **self.attributes))(*arrays))

    def with_buffer(self, side, index, **changes):
        buffers = list(getattr(self, side))
        buffers[index] = buffers[index].update(**changes)
        return dataclasses.replace(self, **{side: tuple(buffers)})

    def with_attribute(self, name, value):
        attributes = {k: v for k, v in (self.attributes | {name: value}).items() if v is not None}
        return dataclasses.replace(self, attributes=attributes)


def record_calls(function, *args):
    """The custom calls that a function really makes."""
    calls, real = [], jax.ffi.ffi_call

    def recording(target, results, **options):
        def call(*operands, **attributes):
            avals = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in operands)
            calls.append(RawCall(target, avals, tuple(results), attributes))
            return real(target, results, **options)(*operands, **attributes)

        return call

    with mock.patch.object(jax.ffi, "ffi_call", recording):
        jax.jit(function).lower(*args)
    return calls
