"""One of two processes that train together. Arguments: the coordinator's address, and which one."""

import json
import sys

import jax
import parallel_models
import training
from jax.sharding import AxisType

import jaxnorm

if __name__ == "__main__":
    address, index = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    report = {}
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("process", "device"), (kind, kind))
        placed = training.on_mesh(mesh, mesh.axis_names, *training.initial())
        report[kind.name] = training.losses(jax.jit(training.step), *placed, 4)
    loss, args = parallel_models.tiny("qwen3")
    fused = jaxnorm.fuse(loss, implementation="native")
    report["fused"] = parallel_models.losses(fused, parallel_models.laid_out("tensor", args)[1])
    print(json.dumps(report))
