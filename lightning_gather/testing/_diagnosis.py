"""Says what differs, and finds the cause by fitting again with one suspect removed at a time."""

from dataclasses import replace

from lightning_gather._errors import name_sources, shorten
from lightning_gather.testing._comparison import is_close
from lightning_gather.testing._fit import FitResult, Job, fit_both_ways
from lightning_gather.testing._trace import Difference

_BATCH_NORM = (
    "BatchNorm (in {}), which takes the statistics of each rank's own rows. Pass "
    "sync_batchnorm=True, or use LayerNorm or GroupNorm."
)
_UNEVEN = (
    "code that takes all ranks to have the same number of rows. Use local_slice(len(x)) in place "
    "of an offset of rank * len(x), and GatherDDPStrategy or global_mean for a mean over samples."
)
_RANDOM = (
    "random numbers, as for noise, masks and augmentation. For this check, leave them out, or "
    "draw them in the dataset, where GatherDDPStrategy seeds them."
)
_LOST_GRADIENT = (
    "a gather whose backward pass drops the other ranks' gradients, such as a pasted GatherLayer, "
    "dist.all_gather, or self.all_gather without sync_grads=True. Use lightning_gather.all_gather."
)
_SUM = "a loss that sums over this rank's rows, since DDP averages the ranks. Return a mean."
_SCALED = "a loss or a gradient that is multiplied by the number of ranks. Leave that factor out."
_LOCAL_LOSS = (
    "a loss that depends on how a batch is split. Use global_mean for a mean over tokens or any "
    "other count that torch's own mean does not take, and all_gather for negatives and statistics."
)
_LOCAL_UPDATE = (
    "it is updated from this rank's rows alone. Update it from all_gather, all_reduce or "
    "global_mean."
)
_OPTIMIZER = (
    "its gradient agrees, so the optimizer, a scheduler or a hook depends on the number of ranks "
    "or on this rank's rows."
)
_START = "make_module does not give the same weights twice. Use torch's global generator."
_NOT_SYNCED = (
    "it is logged without sync, so each rank reports its own samples. Pass sync_dist=True to "
    "self.log, or use GatherDDPStrategy without sync_logs=False."
)
_NOT_A_MEAN = (
    "self.log reduces it as a mean over samples, which it is not, or it is computed from what one "
    "rank has seen. Give self.log the right batch_size, or log a Metric."
)


def explain(job: Job, outcome: FitResult) -> str:
    """Why ``outcome`` has a difference."""
    lines = [_describe(job, outcome)]
    assert outcome.difference is not None
    if outcome.difference.step is None:
        return f"{lines[0]}\nLikely cause: {_guess(job, outcome)}"
    if names := outcome.reference.batch_norms:
        cause = f"{_BATCH_NORM.format(', '.join(shorten(names)))} With sync_batchnorm=True"
        job = replace(job, sync_batchnorm=True)
        if (outcome := fit_both_ways(job)).difference is None:
            return f"{lines[0]}\nCause: {cause}, the runs agree."
        lines += [f"One cause: {cause}, a difference remains.", _describe(job, outcome)]
    if _agrees_on_even_batches(job, outcome):
        return "\n".join([*lines, f"Cause: {_UNEVEN} On even batches, the runs agree."])
    return "\n".join([*lines, f"Likely cause: {_guess(job, outcome)}"])


def _agrees_on_even_batches(job: Job, outcome: FitResult) -> bool:
    assert outcome.difference is not None
    if outcome.difference.step is None or not (
        job.batch_size % job.ranks or job.samples % job.ranks
    ):
        return False
    batch_size = job.batch_size + -job.batch_size % job.ranks
    if (samples := job.samples - job.samples % job.ranks) == 0:
        return False
    difference = fit_both_ways(replace(job, batch_size=batch_size, samples=samples)).difference
    return difference is None or difference.kind == "logged value"


def _describe(job: Job, outcome: FitResult) -> str:
    difference = outcome.difference
    assert difference is not None
    _, step, kind, (name, how, ratio) = difference
    when = "Before step 0" if kind == "parameter" else "After the fit"
    if step is not None:
        when = f"In step {step}" if kind == "gradient" else f"After step {step}"
    ranks = [rank for rank, each in enumerate(outcome.by_rank) if each.difference == difference]
    where = f"{job.ranks} ranks" if len(ranks) == job.ranks else name_sources(ranks)
    subject = f"the gradient of {name!r}" if kind == "gradient" else f"the {kind} {name!r}"
    noun = f" {kind}" if ratio is not None and how.endswith("one process's") else ""
    return f"{when}, {subject} on {where} {how}{noun}."


def _guess(job: Job, outcome: FitResult) -> str:
    difference = outcome.difference
    assert difference is not None
    if difference.kind == "logged value":
        values = {str(each.logs.get(difference.mismatch.name)) for each in outcome.by_rank}
        return _NOT_SYNCED if len(values) > 1 else _NOT_A_MEAN
    if difference.kind == "parameter":
        return _START if difference.step is None else _OPTIMIZER
    if difference.kind == "buffer":
        return _LOCAL_UPDATE
    ratio = difference.mismatch.ratio
    if _losses_agree(job, outcome, difference):
        return _SCALED if ratio is not None and is_close(ratio, job.ranks) else _LOST_GRADIENT
    if ratio is not None and is_close(ratio, job.ranks):
        return _SCALED
    if _losses_add_up(outcome, difference):
        return _SUM
    return _RANDOM if outcome.reference.draws_random_numbers else _LOCAL_LOSS


def _losses_agree(job: Job, outcome: FitResult, difference: Difference) -> bool:
    """If so, the forward pass is right and the fault is in the backward pass."""
    expected, losses = _losses(outcome, difference)
    if expected is None:
        return False
    step = (difference.step or 0) % -(-job.samples // job.batch_size)
    size = min(job.batch_size, job.samples - step * job.batch_size)
    rows = [len(range(rank, size, job.ranks)) for rank in range(job.ranks)]
    return is_close(sum(n * loss for n, loss in zip(rows, losses, strict=True)) / size, expected)


def _losses_add_up(outcome: FitResult, difference: Difference) -> bool:
    expected, losses = _losses(outcome, difference)
    return expected is not None and is_close(sum(losses), expected)


def _losses(outcome: FitResult, difference: Difference) -> tuple[float | None, list[float]]:
    """In the step that differs: one process's, if the step returned one, and each rank's."""
    step = difference.step or 0
    return outcome.reference.losses.get(step), [r.losses.get(step, 0.0) for r in outcome.by_rank]
