"""Handlers that are called directly, with things that Python never passes, return errors."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, INNER_CASES, value_and_gradients
from harness import F32, each


@dataclasses.dataclass(frozen=True)
class RawCall:
    target: str
    operands: tuple
    results: tuple
    attributes: dict

    def run(self):
        call = jax.ffi.ffi_call(self.target, self.results)
        arrays = [np.zeros(aval.shape, aval.dtype) for aval in self.operands]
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


def raw_calls(backend, case, shape=(3, 4, 10)):
    return record_calls(value_and_gradients(backend.bind(case.ours)), *case.arguments(shape, F32))


def spoilt(call):
    for side, buffers in (("operands", call.operands), ("results", call.results[:-1])):
        for index, buffer in enumerate(buffers):
            yield call.with_buffer(side, index, dtype=jnp.int16)
            if (side, index) != ("operands", 0):  # That one gives the call its shape.
                yield call.with_buffer(
                    side, index, shape=(*buffer.shape[:-1], buffer.shape[-1] + 3)
                )
        yield call.with_buffer(side, len(buffers) - 1, shape=(buffers[-1].size,))
        names = call.attributes[side]
        yield call.with_attribute(side, names + ",more")
        yield call.with_attribute(side, names.partition(",")[2])
        yield call.with_attribute(side, "unknown" + names)
    yield call.with_buffer("operands", 0, shape=(0, *call.operands[0].shape[1:]))
    yield call.with_buffer("results", -1, dtype=jnp.uint8)
    for wrong in (np.int64(-1), np.int64(7), np.float32(0), None) * (
        "walk_axis" in call.attributes
    ):
        yield call.with_attribute("walk_axis", wrong)
    for name in {"activation", "x_activation"} & set(call.attributes):
        yield call.with_attribute(name, np.int64(5))


def test_the_cases_call_every_target(kernels):
    calls = (call for case in CASES + INNER_CASES for call in raw_calls(kernels, case))
    assert {call.target for call in calls} == set(kernels.library.handlers)


@each("case", CASES + INNER_CASES)
def test_wrong_buffers_and_attributes(kernels, case):
    calls = raw_calls(kernels, case)
    assert calls
    for call in calls:
        for wrong in spoilt(call):
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="jaxnorm: "):
                wrong.run()
        kernels.watch(call.run)


def test_a_workspace_that_is_too_small(kernels):
    forward, *_ = raw_calls(kernels, CASES[1], (1, 1, 10**6))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="workspace is too small"):
        forward.with_buffer("results", -1, shape=(3,)).run()
