"""One of the two processes of test_sharding.py. Each holds half of the rows."""

import sys

import jax
import numpy as np

import jaxloo as jl


def main(path, port, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    # The defaults would listen on every interface, and may ask a cloud's metadata server.
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        num_processes=2,
        process_id=rank,
        local_device_ids=[0],
        cluster_detection_method="deactivate",
        initialization_timeout=120,
        heartbeat_timeout_seconds=100,
        shutdown_timeout_seconds=60,
        coordinator_bind_address=f"127.0.0.1:{port}",
        partition_index=0,
    )
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    X, y, w = (jax.make_array_from_process_local_data(sharding, np.split(a, 2)[rank]) for a in np.load(path).values())
    print("score", float(jl.tune(jl.ridge(X, y, weights=w), jl.loo).score), flush=True)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
