"""Tells whether a step has communicated, through this package or any other."""

import torch.distributed as dist


def count_collectives() -> int:
    """A number that grows with each collective of this process, in any group."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    groups = dist.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)
