"""The one call that checks a LightningModule on several ranks."""

import warnings
from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import Strategy
from torch.nn import Module
from torch.utils.data import DataLoader, IterableDataset

from lightning_gather._errors import shorten
from lightning_gather.testing._diagnosis import explain
from lightning_gather.testing._fit import Job, fit_both_ways
from lightning_gather.testing._run import check_count

_OURS = ("accelerator", "devices", "num_nodes", "precision", "strategy", "use_distributed_sampler")


def assert_same_on_ranks(
    make_module: Callable[[], LightningModule],
    dataset: Any,
    *,
    batch_size: int,
    ranks: int = 3,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    make_strategy: Callable[[], Strategy] | None = None,
    timeout: float = 120,
    **trainer_options: Any,
) -> None:
    """Check that a module trains and validates on ``ranks`` CPU ranks as it does on one.

    It fits one epoch in float64 both ways, and validates on the same data if the module has a
    ``validation_step``. It compares the gradients, buffers and parameters at each step, and then
    the logged epoch values. A module with dropout is compared with that off, and a warning says so.

    Args:
        make_module: Makes the module, after a seed is set. A class or a lambda will do.
        dataset: Map-style. It is read in order.
        batch_size: Of all ranks together. Choose one that ``ranks`` does not divide, since many
            faults show only on uneven batches.
        ranks: The number of processes.
        collate_fn: As for a ``DataLoader``.
        make_strategy: Makes the strategy; by default ``GatherDDPStrategy()``.
        timeout: Seconds until a fit counts as hanging.
        trainer_options: For the Trainer. ``sync_batchnorm=True`` works here under any strategy.

    Raises:
        AssertionError: With the step, the first tensor that differs, and the likely cause.

    Examples:
        >>> import lightning as L, torch
        >>> class Regression(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(4, 1)
        ...     def training_step(self, x):
        ...         return (self.layer(x) - 1).square().mean()
        ...     def configure_optimizers(self):
        ...         return torch.optim.Adam(self.parameters())
        >>> assert_same_on_ranks(Regression, torch.randn(20, 4), batch_size=8)
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    _check_factory("make_module", make_module, Module)
    if make_strategy is not None:
        _check_factory("make_strategy", make_strategy, Strategy)
    _check_dataset(dataset)
    check_count("batch_size", batch_size)
    check_count("ranks", ranks)
    if taken := [name for name in _OURS if name in trainer_options]:
        raise TypeError(
            f"assert_same_on_ranks sets {' and '.join(taken)} itself: it runs in float64 on CPU "
            "ranks. Use its arguments ranks and make_strategy."
        )
    job = Job(
        make_module=make_module,
        make_strategy=make_strategy,
        dataset=dataset,
        collate_fn=collate_fn,
        samples=len(dataset),
        batch_size=batch_size,
        ranks=ranks,
        timeout=timeout,
        sync_batchnorm=trainer_options.pop("sync_batchnorm", False),
        trainer_options=trainer_options,
    )
    outcome = fit_both_ways(job)
    notes = []
    if outcome.difference is not None and (names := outcome.reference.dropouts):
        notes.append(
            f"The module was compared with dropout off (in {', '.join(shorten(names))}), since "
            "the masks depend on how a batch is split."
        )
        job = replace(job, keeps_dropout=False)
        outcome = fit_both_ways(job)
    if outcome.difference is not None:
        raise AssertionError("\n".join([explain(job, outcome), *notes]))
    for note in notes:
        warnings.warn(note, stacklevel=2)


def _check_factory(name: str, factory: Any, product: type) -> None:
    if isinstance(factory, product) or not callable(factory):
        raise TypeError(
            f"{name} must make a new one for each run, as a class or a lambda does, but got an "
            f"instance of {type(factory).__name__}."
        )


def _check_dataset(dataset: Any) -> None:
    if isinstance(dataset, DataLoader | IterableDataset) or not isinstance(dataset, Sized):
        raise TypeError(
            f"dataset must have a length and an index, but got a {type(dataset).__name__}. Pass a "
            "loader's dataset, or a list of a stream's first samples."
        )
    if not len(dataset):
        raise ValueError("dataset is empty.")
