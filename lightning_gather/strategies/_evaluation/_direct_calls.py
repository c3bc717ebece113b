"""Checks torch's own collectives in a step whose batches differ in size between the ranks."""

from collections.abc import Callable

from lightning_gather._comm import CommContext, DirectCall, get_context
from lightning_gather._errors import GatherMismatchError, contrast

_CURE = (
    "Use lightning_gather.all_gather or global_mean, which take different numbers of rows, or pass "
    "exact_eval=False to pad the batches with repeated samples"
)
_MOVE_NO_ROWS = "barrier", "monitored_barrier", "broadcast"


def check_direct_call(
    comm: CommContext, call: DirectCall, warn: Callable[[str, str], None] | None
) -> None:
    """Raise on all of the call's ranks where the backend would abort or hang. Else ``warn``."""
    members = get_context(call.group)
    if len(set(members.ranks) & set(comm.ranks)) < 2:  # tensor parallelism, on one batch
        return
    if warn is not None and call.name not in _MOVE_NO_ROWS and comm.rank == 0:
        warn(
            f"gives the ranks last batches of different sizes, and the step calls {call.name} of "
            "torch.distributed directly. That fails if it sends rows, and a mean over ranks is "
            f"biased. {_CURE}",
            "direct collectives",
        )
    if call.sizes is None:
        return
    members = comm if members.ranks == comm.ranks else members
    by_rank = members.handshake(f"torch.distributed's {call.name}", call.sizes)
    if any(sizes != call.sizes for sizes in by_rank):
        counts = (f"{sum(sizes) // max(len(sizes), 1)} elements" for sizes in by_rank)
        raise GatherMismatchError(
            f"A step calls {call.name} of torch.distributed directly, on tensors of "
            f"{contrast(zip(members.ranks, counts, strict=True))}. Exact evaluation gives the "
            f"ranks last batches of different sizes. {_CURE}."
        )
