"""A Ray node, until standard input closes. test_ray.py starts it."""

import sys

import ray

(scratch,) = sys.argv[1:]
node = ray.init(
    "local",
    num_cpus=2,
    num_gpus=0,
    resources={"TPU": 0},  # Ray asks a metadata service about any that it finds.
    object_store_memory=100 << 20,
    include_dashboard=False,
    log_to_driver=False,  # Nobody reads this process's output past the address.
    _node_ip_address="127.0.0.1",
    _temp_dir=scratch,
)
try:
    print(f"address {node.address_info['address']}", flush=True)
    sys.stdin.read()
finally:
    ray.shutdown()
