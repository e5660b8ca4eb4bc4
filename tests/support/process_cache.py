"""Runs sharded calls with a persistent cache. Arguments: the cache's folder, and 1 or -1 for order.

For each call, it prints whether the cache served it, and its error against plain JAX.
"""

import json
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm

X = np.random.default_rng(0).normal(size=(8, 4, 4)).astype(np.float32)
drop = partial(jaxnorm.dropout, key=np.uint32([1, 2]))
# Outside their partitioning rules, the programs of each group are the same.
LOOKALIKES = {
    "rms_norm": jaxnorm.rms_norm,
    "layer_norm": jaxnorm.layer_norm,
    "epsilon": partial(jaxnorm.rms_norm, epsilon=1.0),
    "activation": partial(jaxnorm.rms_norm, activation="relu"),
    "axis": partial(jaxnorm.rms_norm, axis=1),
    "softmax": jaxnorm.softmax,
    "log_softmax": jaxnorm.log_softmax,
    "scale": partial(jaxnorm.softmax, scale=2.0),
    "dropout": partial(drop, rate=0.25),
    "rate": partial(drop, rate=0.5),
    "broadcast_dims": partial(drop, rate=0.25, broadcast_dims=1),
}


def sharded(kind, *spec):
    return jax.device_put(X, NamedSharding(jax.make_mesh((4,), ("a",), (kind,)), P(*spec)))


def main(folder, order):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events, report = [], {}
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))

    def run(name, function, x, wrap=lambda f: f):
        def program(implementation):
            return jax.value_and_grad(
                lambda x: jnp.sin(function(x, implementation=implementation)).sum()
            )

        want = jax.jit(lambda x: program("xla")(x)[1])(X)
        events.clear()
        got = jax.jit(wrap(lambda x: program("native")(x)[1]))(x)
        hit = "/jax/compilation_cache/cache_hits" in events
        report[name] = {"hit": hit, "error": float(np.abs(np.subtract(got, want)).max())}

    auto = sharded(AxisType.Auto, "a")
    run("one device", jaxnorm.rms_norm, X)
    run("explicit", jaxnorm.rms_norm, sharded(AxisType.Explicit, "a"))
    manual = jax.shard_map(mesh=auto.sharding.mesh, in_specs=P("a"), out_specs=P("a"))
    run("shard_map", jaxnorm.rms_norm, auto, manual)
    for name, function in [*LOOKALIKES.items()][:: int(order)]:
        run(name, function, auto)
    uneven = partial(jax.lax.with_sharding_constraint, shardings=auto.sharding)
    (row,) = jaxnorm.explain(lambda x: jaxnorm.rms_norm(uneven(x[:7]), axis=0), auto)
    print(json.dumps({"calls": report, "reason": row.reason}))


if __name__ == "__main__":
    main(*sys.argv[1:])
