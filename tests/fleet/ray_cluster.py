"""A Ray cluster of one node that touches nothing beyond loopback. It ends when stdin closes."""

import sys

import ray
from ray._private.node import Node

if __name__ == "__main__":
    # Even with the dashboard and usage statistics off, this process would ask the clouds'
    # metadata addresses where it is running. Actors do not need it.
    assert hasattr(Node, "start_api_server") and not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    Node.start_api_server = lambda *_, **__: None
    context = ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # Or it would ask the same about TPUs.
        include_dashboard=False,
        object_store_memory=80 * 2**20,
        _temp_dir=sys.argv[1],
    )
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()
