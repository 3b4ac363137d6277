"""The device mesh, the sharding rules and the kernels."""
