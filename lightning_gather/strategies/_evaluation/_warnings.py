"""What to tell the user where evaluation cannot be exact. None where it can."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_gather._lightning import (
    Layout,
    is_plain_batching,
    may_stray_from_sampler,
    unwrapped_batches,
)
from lightning_gather.strategies._evaluation._sharding import SizedBatches, equal_steps_layout


def of_unsharded(loader: Any, stage: str) -> str | None:
    if equal_steps_layout(loader) is not None:
        return None
    cause, cure = _diagnose(loader)
    return (
        f"cannot shard a {stage} loader that {cause}. The results are exact only if no sample "
        f"reaches two ranks. If one may, {cure}, or give each sample an id (id_key, id_state)"
    )


def of_counted_stand_in(layouts: Sequence[Layout | None], cause: str) -> str | None:
    if not any(layout is not None and layout.short_steps for layout in layouts):
        return None
    return (
        f"cannot drop a repeated sample from a step that {cause}. Use a batch size of at least 2, "
        "and no more ranks than samples"
    )


def of_combining(
    loaders: Sequence[Any], layouts: Sequence[Layout | None], mode: str | None
) -> str | None:
    """Cutting or cycling to a number of steps picks other samples on other numbers of ranks."""
    steps = {
        Fraction(layout.samples, getattr(unwrapped_batches(loader), "batch_size", None) or 1)
        for loader, layout in zip(loaders, layouts, strict=True)
        if layout is not None
    }
    if mode == "max_size" or len(steps) < 2:
        return None
    return (
        f"cannot give one device's samples for a CombinedLoader in the mode {mode!r} whose "
        "loaders differ in length. Use the mode 'sequential' or 'max_size', which reads each "
        "sample once"
    )


def of_ignored_batch_sampler(loader: Any) -> str | None:
    """Ask this after the loop. A subclass of ``DataLoader`` may make its batches in its own way."""
    batches = unwrapped_batches(loader) if isinstance(loader, DataLoader) else None
    if not isinstance(batches, SizedBatches) or batches.was_read:
        return None
    if not batches.layout.samples % batches.layout.ranks:
        return None
    return (
        f"cannot shard a {type(loader).__name__}, whose __iter__ does not read its batch_sampler, "
        "so some samples were repeated. Take the batches from super().__iter__()"
    )


def of_dropped_batches(loader: Any, layout: Layout | None, limit: float, steps: int) -> str | None:
    """A stand-in is known by its place, so it passes for a sample once an earlier batch is gone."""
    if layout is None or not may_stray_from_sampler(loader):
        return None
    has_stand_in = any(map(layout.is_padding, layout.short_steps))
    if not has_stand_in or steps >= min(limit, len(layout.batch_sizes)):
        return None
    return (
        f"cannot shard a {type(loader).__name__}, whose __iter__ drops batches, so a sample may be "
        "repeated. Yield every batch, and skip it in the step"
    )


def of_unequal_lists(items_by_rank: Sequence[Mapping[str, int]]) -> str | None:
    """``items_by_rank`` counts the items of each metric that has no fused sync."""
    names = dict.fromkeys(name for items in items_by_rank for name in items)
    unequal = [x for x in names if len({items.get(x) for items in items_by_rank}) > 1]
    if not unequal:
        return None
    return (
        f"has given the ranks different numbers of items in {', '.join(unequal)}, on which "
        "torchmetrics' own sync aborts or hangs. Leave fuse_metrics on and the metric's sync as it "
        "is, or pass exact_eval=False to pad the batches with repeated samples"
    )


def _diagnose(loader: Any) -> tuple[str, str]:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return "is a stream", "use a map-style dataset and a batch_size"
    batches = unwrapped_batches(loader)
    if batches is not None and not is_plain_batching(batches):
        return "makes its own batches", (
            "wrap its batch sampler in lightning_gather.samplers.GlobalBatchSampler, or use a "
            "map-style dataset and a batch_size"
        )
    sampler = loader.sampler if batches is None else batches.sampler
    if not isinstance(sampler, DistributedSampler):
        return "has no distributed sampler", "leave use_distributed_sampler on"
    if batches is None and not getattr(loader, "in_order", True):
        return "has neither a batch_size nor an order", "pass in_order=True"
    return "deals out its samples in its own way", "let Lightning add the distributed sampler"
