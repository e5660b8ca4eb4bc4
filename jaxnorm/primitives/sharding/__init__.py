"""From a mesh to one device's arrays.

The modules, in the order in which a call meets them:

    partitioning.py  `shard_map` on explicit meshes, `custom_partitioning` on automatic ones
    tilings.py       XLA's shardings, named by the axes of a mesh
    by_rows.py       a kernel's rule for Shardy, and its arrays' specs
    specs.py         the sharding that a call's arrays agree on
    exchange.py      all-to-alls for arrays that disagree with it
    shard.py         what one device runs on its shard
"""
