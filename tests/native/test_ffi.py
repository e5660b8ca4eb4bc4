"""Handlers that are called directly, with things that Python never passes, return errors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, HEAD, INNER_CASES, value_and_gradients
from halved_rows import halving_rows
from harness import F32, each
from raw_calls import record_calls

import jaxnorm

EVERY_CASE = [*CASES, *INNER_CASES, HEAD]


def calls_of(backend, case, shape=(3, 4, 10)):
    return record_calls(value_and_gradients(backend.bind(case.ours)), *case.arguments(shape, F32))


def split_calls_of(backend, case):
    with halving_rows():
        return [call for call in calls_of(backend, case) if call.target.endswith("_v2")]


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
        yield call.with_attribute(name, np.int64(7))


def test_the_cases_call_every_target(kernels):
    calls = (
        call
        for case in EVERY_CASE
        for of in (calls_of, split_calls_of)
        for call in of(kernels, case)
    )
    assert {call.target for call in calls} == set(kernels.library.handlers)


@each("case", EVERY_CASE)
def test_wrong_buffers_and_attributes(kernels, case):
    calls = calls_of(kernels, case)
    assert calls
    for call in calls:
        for wrong in spoilt(call):
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="jaxnorm: "):
                wrong.run()
        kernels.watch(call.run)


@each("case", [CASES[0], CASES[6], CASES[8]])
def test_wrong_summaries(kernels, case):
    for call in split_calls_of(kernels, case):
        kernels.watch(call.run)
        wrong = [call.with_attribute("whole_width", np.int64(-1))]
        for side in ("operands", "results"):
            for index, name in enumerate(call.attributes[side].split(",")):
                if name in ("summary", "merged0"):
                    shape = (*getattr(call, side)[index].shape[:-1], 4)
                    wrong.append(call.with_buffer(side, index, shape=shape))
                    wrong.append(call.with_buffer(side, index, dtype=jnp.float16))
                    names = call.attributes[side].replace(name, "merged1")
                    wrong.append(call.with_attribute(side, names))
        for spoilt_call in wrong:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="jaxnorm: "):
                spoilt_call.run()


def test_an_attribute_that_is_left_out_has_its_default(kernels):
    x, scale = np.full((2, 8), 3, F32), np.full((1, 8), 5, F32)
    norm = partial(kernels.bind(jaxnorm.rms_norm), scale_offset=1)
    (call,) = record_calls(norm, x, scale[0])
    for offset, want in ((np.float64(1), 6), (None, 5)):
        y, *_ = call.with_attribute("scale_offset", offset).run(x, scale)
        np.testing.assert_allclose(y, want, rtol=1e-5)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="wrong type"):
        call.with_attribute("scale_offset", np.int64(1)).run(x, scale)


def test_a_workspace_that_is_too_small(kernels):
    forward, *_ = calls_of(kernels, CASES[1], (1, 1, 10**6))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="workspace is too small"):
        forward.with_buffer("results", -1, shape=(3,)).run()
