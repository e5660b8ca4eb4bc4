"""Turns FFI kernels into JAX operations that work under every transformation.

The machinery, which knows no operation:

    call.py             what a primitive is told: operands, wanted results, axes, options
    kernel.py           a kernel as a primitive
    batching.py         vmap
    tangent.py          a backward kernel as the transpose of a linear primitive
    differentiation.py  two kernels as one differentiable operation
    lowering.py         the choice between a kernel and its definition
    partitioning.py     meshes
    tilings.py          XLA's shardings, named by the axes of a mesh
    specs.py            the sharding that a call's arrays agree on
    exchange.py         all-to-alls for arrays that disagree with it
    shard.py            what one device runs on its shard
    launch.py           the choice of an engine
    rows.py, columns.py a call's arrays as that engine sees them
    custom_call.py      the custom call itself
    record.py           what `explain` reads
    compat.py           all that leans on JAX's unstable interfaces

Each other module declares one operation.
"""
