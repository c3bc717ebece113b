"""Reduces all of an epoch's logged values in one exchange, each over the ranks that logged it."""

import enum
import math
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_gather._comm import CommContext
from lightning_gather._lightning import LogOptions, LoopResults
from lightning_gather.metrics import fetched_together
from lightning_gather.strategies._logs._step_values import check_alike, reduce_numbers
from lightning_gather.strategies._metrics import drop_cached_result, has_cached_result

_CALL = "self.log(the epoch's values)"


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

    def __init__(
        self, trainer: Trainer, comm: CommContext, results: LoopResults, sync_all: bool
    ) -> None:
        self.results = results
        self.keys_with_data: set[str] = set()  # logged in a real step
        self.unsent_keys: dict[str, None] = {}  # in the order of logging
        self._trainer, self._comm, self._sync_all = trainer, comm, sync_all
        self._reports: dict[str, dict[int, _Report]] = {}  # by key and rank, alike on all ranks

    def reset(self) -> None:
        self.keys_with_data.clear()
        self.unsent_keys.clear()
        self._reports.clear()

    def on_read(self) -> None:
        """A read communicates only where Lightning's own would."""
        if any(map(self._needs_other_ranks, self._due_keys())):
            self.sync(Moment.READ)

    def sync(self, moment: Moment) -> None:
        """Exchange values, again and again while some rank is at an earlier moment."""
        index = self.results.dataloader_idx
        own_place = [math.inf if index is None else index, int(moment)]
        while True:
            reports = self._make_reports(self._due_keys())
            places, by_rank = zip(*self._comm.handshake(_CALL, [own_place, reports]), strict=True)
            earliest = min(places)
            index = None if earliest[0] == math.inf else earliest[0]
            if earliest[0] == own_place[0]:
                for key in reports:
                    del self.unsent_keys[key]
            heard: list[dict[str, Any]] = [
                each if at[0] == earliest[0] else {}
                for at, each in zip(places, by_rank, strict=True)
            ]
            self._take_in(heard, index)
            if earliest == own_place:
                return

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
        return entry.options.sync_dist or self._sync_all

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
            reports[key] = _Report(entry.options, entry.options.sync_dist or self._sync_all)
            if key in self.keys_with_data:
                is_mean = entry.options.reduction == "mean"
                tensors[key] = [entry.value, entry.weight] if is_mean else [entry.value]
        numbers = iter(_read([tensor for each in tensors.values() for tensor in each]))
        for key, (total, *weight) in tensors.items():
            pair = next(numbers), next(numbers) if weight else 0
            reports[key] = _Report(*reports[key][:2], *pair, total.dtype == torch.float64)
        return reports

    def _take_in(self, by_rank: list[dict[str, Any]], index: int | None) -> None:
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
            elif is_synced or key not in self.keys_with_data:
                with_data = [x for _, x in sorted(reports.items()) if x.total is not None]
                if with_data:
                    values[key] = with_data
                elif key in self.results:
                    self.results[key].hide()
        self._set_values(values, index)
        if metrics:
            self._compute_metrics(metrics, index)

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

    def _compute_metrics(self, metrics: dict[str, LogOptions], index: int | None) -> None:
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
                self.results[key].set_epoch_value(metric.compute())

    def _find_metric(self, options: LogOptions) -> Metric:
        modules = dict(self._trainer.lightning_module.named_modules(remove_duplicate=False))
        if not isinstance(metric := modules.get(options.metric_attribute or ""), Metric):
            raise ValueError(
                f"other ranks have logged the metric {options.name!r}, which all ranks must "
                f"compute together, but the module has no {options.metric_attribute!r} here. Make "
                "the metric on every rank, or give it sync_on_compute=False."
            )
        return metric


def _read(tensors: list[Tensor]) -> list[float]:
    """The numbers in 0-dim tensors, with one wait for the device however many there are."""
    on_device = [each for each in tensors if not each.is_cpu]
    copies = iter(torch.stack([each.double() for each in on_device]).tolist() if on_device else ())
    return [each.item() if each.is_cpu else next(copies) for each in tensors]
