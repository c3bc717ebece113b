"""Checks torch's own collectives in a step whose batches are uneven, or repeat a sample."""

from collections.abc import Callable

from lightning_gather._comm import CommContext, DirectCall, get_context
from lightning_gather._errors import GatherMismatchError, contrast

_CURE = (
    "Use lightning_gather.all_gather or global_mean, which take different numbers of rows, or pass "
    "exact_eval=False to pad the batches with repeated samples"
)
_MOVE_NO_ROWS = "barrier", "monitored_barrier", "broadcast"


def check_uneven_call(
    comm: CommContext, call: DirectCall, warn: Callable[[str, str], None] | None
) -> None:
    """Raise on all of the call's ranks where the backend would abort or hang. Else ``warn``."""
    if not _joins_batches(comm, call):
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
    members = get_context(call.group)
    members = comm if members.ranks == comm.ranks else members
    by_rank = members.handshake(f"torch.distributed's {call.name}", call.sizes)
    if any(sizes != call.sizes for sizes in by_rank):
        counts = (f"{sum(sizes) // max(len(sizes), 1)} elements" for sizes in by_rank)
        raise GatherMismatchError(
            f"A step calls {call.name} of torch.distributed directly, on tensors of "
            f"{contrast(zip(members.ranks, counts, strict=True))}. Exact evaluation gives the "
            f"ranks last batches of different sizes. {_CURE}."
        )


def check_stand_in_call(
    comm: CommContext, warn: Callable[[str, str], None], call: DirectCall | None
) -> None:
    if call is not None and call.name not in _MOVE_NO_ROWS and _joins_batches(comm, call):
        warn_of_sent_stand_in(f"{call.name} of torch.distributed", warn)


def warn_of_sent_stand_in(call: str, warn: Callable[[str, str], None]) -> None:
    warn(
        f"cannot take a stand-in step out of {call}, so its result includes a repeated sample. "
        "Use lightning_gather.all_gather, all_reduce or global_mean, which leave it out",
        "a stand-in in a collective",
    )


def _joins_batches(comm: CommContext, call: DirectCall) -> bool:
    """Not so in tensor parallelism, whose ranks hold the same batch."""
    return len(set(get_context(call.group).ranks) & set(comm.ranks)) > 1
