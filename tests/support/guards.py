"""Runs the kernels on buffers that XLA never gives them.

Each buffer is placed inside a larger one, between guards, and each result starts out as poison. A
shim then points the real handler at the inner parts. A kernel that writes to a guard has its
results replaced by poison, so any check of values also checks that.
"""

import contextlib
import ctypes
import itertools
import math
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

_BASE = [("struct_size", c_size_t), ("extension", c_void_p)]


class _Buffer(ctypes.Structure):
    _fields_ = (*_BASE, ("dtype", c_int), ("data", c_void_p), ("rank", c_int64), ("dims", c_void_p))


class _Buffers(ctypes.Structure):
    _fields_ = (*_BASE, ("size", c_int64), ("types", c_void_p), ("at", POINTER(POINTER(_Buffer))))


class _Frame(ctypes.Structure):
    _fields_ = (
        *_BASE,
        *[("api", c_void_p), ("context", c_void_p), ("stage", c_int)],
        *[("operands", _Buffers), ("results", _Buffers)],
    )


_Handler = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_shims = []  # XLA keeps their addresses for good.
_numbers = itertools.count()
_ffi_call = jax.ffi.ffi_call


def _register_shim(backend, target, operands, results, margin):
    stages = backend.library.handlers[target]
    handler = _Handler(_capsule_pointer(stages["execute"], None))

    def shim(pointer):
        frame = pointer.contents
        if frame.extension:  # XLA is asking for the handler's metadata.
            return handler(pointer)
        with contextlib.ExitStack() as patches:
            patches.enter_context(_patched(frame.operands, size=len(operands)))
            for buffers, avals in ((frame.operands, operands), (frame.results, results)):
                for i, aval in enumerate(avals):
                    buffer, dims = buffers.at[i].contents, (c_int64 * aval.ndim)(*aval.shape)
                    patches.callback(len, dims)  # Keeps it alive.
                    data = buffer.data + margin * aval.dtype.itemsize
                    inner = _patched(buffer, data=data, rank=aval.ndim, dims=ctypes.addressof(dims))
                    patches.enter_context(inner)
            return handler(pointer)

    _shims.append(_Handler(shim))
    name = f"guarded_{next(_numbers)}"
    platform = {"cpu": "cpu", "cuda": "CUDA"}[backend.name]
    jax.ffi.register_ffi_target(
        name, stages | {"execute": jax.ffi.pycapsule(_shims[-1])}, platform=platform
    )
    return name


@contextlib.contextmanager
def _patched(structure, **fields):
    before = {name: getattr(structure, name) for name in fields}
    for name, value in fields.items():
        setattr(structure, name, value)
    yield
    for name, value in before.items():
        setattr(structure, name, value)


def _poison(dtype):
    return jnp.asarray(jnp.nan if jnp.issubdtype(dtype, jnp.floating) else 77, dtype)


def _is_poison(array):
    return jnp.isnan(array) if jnp.issubdtype(array.dtype, jnp.floating) else array == 77


@contextlib.contextmanager
def guarded(backend, margin):
    """Buffers start `margin` elements into an aligned one, and as many follow them."""

    def ffi_call(target, types, **_):
        def call(*operands, **attributes):
            name = _register_shim(backend, target, [*map(jax.typeof, operands)], types, margin)
            padded = [lax.pad(a.ravel(), _poison(a.dtype), [(margin, margin, 0)]) for a in operands]
            blank = [jnp.full(math.prod(t.shape) + 2 * margin, _poison(t.dtype)) for t in types]
            aliases = {len(operands) + i: i for i in range(len(types))}
            written = _ffi_call(name, blank, input_output_aliases=aliases)(
                *padded, *blank, **attributes
            )
            guards = (guard for a in written for guard in (a[:margin], a[-margin:]))
            intact = jnp.stack([_is_poison(guard).all() for guard in guards]).all()
            return [
                jnp.where(intact, a[margin:-margin].reshape(t.shape), _poison(t.dtype))
                for a, t in zip(written, types, strict=True)
            ]

        return call

    used = len(_shims)
    with mock.patch.object(jax.ffi, "ffi_call", ffi_call):
        yield
    assert len(_shims) > used
