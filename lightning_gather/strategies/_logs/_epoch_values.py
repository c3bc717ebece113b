"""Reduces all of an epoch's logged values in one exchange, each over the ranks that logged it."""

import enum
import math
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from lightning_gather._comm import get_context
from lightning_gather._lightning import LogOptions, LoopResults
from lightning_gather.metrics import NoDataError, fetched_together
from lightning_gather.strategies._logs._step_values import check_alike, read_numbers, reduce_numbers
from lightning_gather.strategies._metrics import drop_cached_result, has_cached_result
from lightning_gather.strategies._run import Run

_CALL = "self.log(the epoch's values)"
_ONCE_AN_EPOCH = tuple(
    f"{stage}_{moment}"
    for stage in ("train", "validation", "test", "epoch")
    for moment in ("start", "end")
)


class Moment(enum.IntEnum):
    """When ranks exchange values, in the order of an epoch."""

    LOADER_END = 0
    READ = 1  # of `trainer.callback_metrics` or the like, which not every rank need make
    PROGRESS_BAR = 2
    MONITORS = 3
    EPOCH_END = 4


class _Report(NamedTuple):
    """What one rank says of one key."""

    options: LogOptions
    is_synced: bool
    total: float | None = None  # None for a metric object, or where only stand-ins logged
    weight: float = 0
    is_double: bool = False
    is_cached: bool = False  # whether a metric object holds its result already


class EpochValues:
    """The values of one loop."""

    def __init__(self, run: Run, results: LoopResults, sync_logs: bool | None) -> None:
        self.results = results
        self.keys_with_data: set[str] = set()  # logged in a real step
        self.unsent_keys: dict[str, None] = {}  # in the order of logging
        self._run, self._trainer, self._comm = run, run.trainer, run.comm
        self._sync_logs = sync_logs
        self._reports: dict[str, dict[int, _Report]] = {}  # by key and rank, alike on all ranks
        self._carried: dict[str, _Report] = {}  # from before a resume, on rank 0
        self._postponed: dict[str, Metric] = {}

    def reset(self) -> None:
        for held in self.keys_with_data, self.unsent_keys, self._reports, self._carried:
            held.clear()

    def export(self) -> dict[str, Any]:
        """The totals so far of the values that are joined. Every rank must call this."""
        own = self._make_reports([key for key in self.unsent_keys if self.results[key].is_live])
        totals: dict[str, _Report] = {}
        for reports in get_context().handshake(_CALL, own):
            for key, (options, *rest) in reports.items():
                report = _Report(LogOptions(*options), *rest)
                if report.is_synced and report.total is not None:
                    totals[key] = _merged(totals.get(key), report)
        return {key: [list(report.options), *report[1:]] for key, report in totals.items()}

    def carry_over(self, totals: dict[str, Any]) -> None:
        for key, (options, *rest) in () if self._comm.rank else totals.items():
            self._carried[key] = _Report(LogOptions(*options), *rest)

    def on_read(self) -> None:
        """The steps' values are joined before any hook can read them.

        Only a value that a hook has just logged, and asked to be synced, is left. For that one
        Lightning's own read communicates too.
        """
        if any(map(self._needs_other_ranks, self._due_keys())):
            self.sync(Moment.READ)

    def sync(self, moment: Moment, note: Any = None) -> list[Any]:
        """Exchange values, again and again while some rank is at an earlier moment.

        Returns each rank's ``note``.
        """
        index = self.results.dataloader_idx
        own_place = [math.inf if index is None else index, int(moment)]
        while True:
            reports = self._make_reports(self._due_keys())
            sent = [own_place, reports, note]
            places, by_rank, notes = zip(*self._meet(_CALL, sent), strict=True)
            earliest = min(places)
            index = None if earliest[0] == math.inf else earliest[0]
            if earliest[0] == own_place[0]:
                for key in reports:
                    self.unsent_keys.pop(key, None)
            heard: list[dict[str, Any]] = [
                each if at[0] == earliest[0] else {}
                for at, each in zip(places, by_rank, strict=True)
            ]
            self._take_in(heard, index, may_postpone=moment == Moment.LOADER_END)
            if earliest == own_place:
                return list(notes)

    def compute_postponed(self) -> None:
        """Metrics that lacked data after their own loader, as queries do before the corpus."""
        postponed, self._postponed = self._postponed, {}
        for key, metric in postponed.items():
            self.results.publish_epoch_value(key, metric.compute())

    def _meet(self, call: str, own: Any) -> list[Any]:
        """Also where a hook on one rank may have asked to stop."""
        is_led = self._run.meetings.defers_signals
        return (self._run.meetings.meet if is_led else self._comm.handshake)(call, own)

    def _due_keys(self) -> list[str]:
        results = self.results
        return [
            key
            for key in self.unsent_keys
            if results[key].dataloader_idx == results.dataloader_idx and results[key].is_live
        ]

    def _needs_other_ranks(self, key: str) -> bool:
        entry = self.results[key]
        if entry.options.reduction == "metric":
            return entry.value.sync_on_compute and not has_cached_result(entry.value)
        return self._is_reduced(entry.options)

    def _is_reduced(self, options: LogOptions) -> bool:
        if options.sync_dist or self._sync_logs is not None:
            return options.sync_dist or bool(self._sync_logs)
        return not options.hook.endswith(_ONCE_AN_EPOCH)

    def _make_reports(self, keys: list[str]) -> dict[str, _Report]:
        entries = {key: self.results[key] for key in keys}
        reports, tensors = {}, {}
        for key, entry in entries.items():
            if entry.options.reduction == "metric":
                # Whether a metric syncs is its own setting, whatever `sync_dist` says.
                syncs = entry.value.sync_on_compute and entry.value.process_group is None
                is_cached = has_cached_result(entry.value)
                reports[key] = _Report(entry.options, syncs, is_cached=is_cached)
                continue
            reports[key] = _Report(entry.options, self._is_reduced(entry.options))
            if key in self.keys_with_data:
                is_mean = entry.options.reduction == "mean"
                tensors[key] = [entry.value, entry.weight] if is_mean else [entry.value]
        numbers = iter(read_numbers([tensor for each in tensors.values() for tensor in each]))
        for key, (total, *weight) in tensors.items():
            pair = next(numbers), next(numbers) if weight else 0
            reports[key] = _Report(*reports[key][:2], *pair, total.dtype == torch.float64)
        for key, carried in self._carried.items():
            if key in reports or key not in self._reports:
                reports[key] = _merged(reports.get(key), carried)
        return reports

    def _take_in(
        self, by_rank: list[dict[str, Any]], index: int | None, may_postpone: bool
    ) -> None:
        changed = {}
        for rank, sent in enumerate(by_rank):
            for key, (options, *rest) in sent.items():
                changed[key] = self._reports.setdefault(key, {})
                changed[key][rank] = _Report(LogOptions(*options), *rest)
        values, metrics = {}, {}
        for key, reports in changed.items():
            options = reports[min(reports)].options
            if is_synced := any(each.is_synced for each in reports.values()):
                held = (reports.get(rank) for rank in range(self._comm.size))
                check_alike(self._comm, options.name, [x and x.options.reduction for x in held])
            if options.reduction == "metric":
                if is_synced:
                    metrics[key] = options
                continue
            with_data = [x for _, x in sorted(reports.items()) if x.total is not None]
            if not is_synced and self._sync_logs is None and with_data:
                values[key] = [self._of_first_rank(with_data)]
            elif with_data and (is_synced or key not in self.keys_with_data):
                values[key] = with_data
            elif not with_data and key in self.results:
                self.results[key].hide()
        self._set_values(values, index)
        if metrics:
            self._compute_metrics(metrics, index, may_postpone and index is not None)

    def _of_first_rank(self, reports: list[_Report]) -> _Report:
        """A value that is logged once may be a result over all rows, so it is not averaged."""
        first, *others = [(each.total or 0.0) / (each.weight or 1) for each in reports]
        if not all(
            math.isclose(first, x, rel_tol=1e-4) or (x != x and first != first) for x in others
        ):
            self._run.warn_on_rank_0(
                f"gives all ranks rank 0's value of {reports[0].options.name!r}, which the ranks "
                f"logged differently in {reports[0].options.hook}. To compute it from all rows, "
                "use a metric, GatherOutputs or all_gather. To average it, pass sync_dist=True"
            )
        return reports[0]

    def _set_values(self, values: dict[str, list[_Report]], index: int | None) -> None:
        for key, reports in values.items():
            if key not in self.results:
                self.results.adopt(key, reports[0].options, index, None)
            entry, reduction = self.results[key], reports[0].options.reduction
            number = reduce_numbers(reduction, [each.total or 0.0 for each in reports])
            if reduction == "mean":
                weight = sum(each.weight for each in reports)
                number = number / weight if weight else math.nan
            dtype = torch.float64 if any(each.is_double for each in reports) else torch.float32
            device = entry.value.device
            # A fill, since a copy from the host would wait for the device.
            entry.set_epoch_value(torch.full((), number, dtype=dtype, device=device))

    def _compute_metrics(
        self, metrics: dict[str, LogOptions], index: int | None, may_postpone: bool
    ) -> None:
        """In one order on all ranks, those that did not log them too, and after one gather."""
        if any(len(self._reports[key]) < self._comm.size for key in metrics):
            with self._comm.raise_together("self.log"):
                for key, options in metrics.items():
                    if key not in self.results:
                        self.results.adopt(key, options, index, self._find_metric(options))
        objects = {key: self.results[key].value for key in metrics}
        for key, metric in objects.items():
            if sum(each.is_cached for each in self._reports[key].values()) < self._comm.size:
                for member in metric.modules():
                    if isinstance(member, Metric):
                        drop_cached_result(member)
        with fetched_together("self.log(metrics)", objects):
            for key, metric in objects.items():
                try:
                    self.results[key].set_epoch_value(metric.compute())
                except NoDataError:
                    if not may_postpone:
                        raise
                    self._postponed[key] = metric
                    self.results[key].hide()

    def _find_metric(self, options: LogOptions) -> Metric:
        modules = dict(self._trainer.lightning_module.named_modules(remove_duplicate=False))
        if not isinstance(metric := modules.get(options.metric_attribute or ""), Metric):
            raise ValueError(
                f"other ranks have logged the metric {options.name!r}, which all ranks must "
                f"compute together, but the module has no {options.metric_attribute!r} here. Make "
                "the metric on every rank, or give it sync_on_compute=False."
            )
        return metric


def _merged(first: _Report | None, second: _Report) -> _Report:
    if first is None or first.total is None or second.total is None:
        return second
    total = reduce_numbers(first.options.reduction, [first.total, second.total])
    return first._replace(total=total, weight=first.weight + second.weight)
