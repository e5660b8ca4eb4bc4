"""Turns FFI kernels into JAX operations that work under every transformation.

Nothing here knows a particular operation: those are in `_ops/`.

    call.py          what a primitive is told (`Call`), and what a kernel declares (`Signature`)
    axes.py          reductions over a call's axes, and the type of its arithmetic
    kernel.py        a kernel as a primitive, with `vmap`
    autodiff.py      a forward and a backward kernel as one differentiable operation
    linear.py        a value that `linear_transpose` treats as another formula for it
    mapping.py       the same mapped axes for a function and its derivative rule
    unshared.py      a barrier between matrix products with the same input
    lowering.py      the choice between a kernel and its definition in plain JAX
    record.py        what `explain` reads
    uint64.py        64-bit indices, for dropout masks
    interpreters.py  rules for checkify and jet
    imports.py       the wait for a program to import those two
    compat.py        all else that leans on JAX's unstable interfaces
    ffi/             from one device's arrays to a custom call
    sharding/        from a mesh to one device's arrays
"""
