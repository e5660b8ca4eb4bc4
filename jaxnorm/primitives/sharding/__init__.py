"""From a mesh to one device's arrays.

The modules, in the order in which a call meets them:

    partitioning.py  the arrays' types, and `shard_map` on explicit meshes
    automatic.py     `custom_partitioning` on meshes with automatic axes
    tilings.py       XLA's shardings, named by the axes of a mesh
    partitioner.py   what those two ask of an operation
    by_rows.py       a kernel's answer
    specs.py         the sharding that a call's arrays agree on
    exchange.py      all-to-alls for arrays that disagree with it
    shard.py         what one device runs on its shard
"""
