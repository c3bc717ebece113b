"""The private names of torchmetrics that this package relies on, and their check."""

import torchmetrics
from torchmetrics import Metric, MetricCollection

_TESTED_VERSIONS = "1.6 to 1.9"
# We override most of these, so a rename would raise nothing, and bring back torchmetrics' own sync.
_METHODS: dict[type, tuple[str, ...]] = {
    Metric: (
        "_apply",
        "_copy_state_dict",
        "_load_from_state_dict",
        "_move_list_states_to_cpu",
        "_plot",
        "_reduce_states",
        "_sync_dist",
        "_wrap_compute",
        "_wrap_update",
    ),
    MetricCollection: ("_equal_metric_states",),
}
_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    Metric: (
        "_cache",
        "_computed",
        "_defaults",
        "_enable_grad",
        "_forward_cache",
        "_is_synced",
        "_persistent",
        "_reductions",
        "_should_unsync",
        "_to_sync",
        "_update_count",
    ),
    MetricCollection: ("_enable_compute_groups", "_groups_checked"),
}


def check_private_names(metric: Metric | MetricCollection) -> None:
    """Raise unless the installed torchmetrics has every private name that we use on ``metric``."""
    base = Metric if isinstance(metric, Metric) else MetricCollection
    missing = [name for name in _METHODS[base] if not hasattr(base, name)]
    missing += [name for name in _ATTRIBUTES[base] if not hasattr(metric, name)]
    if missing:
        raise RuntimeError(
            f"lightning_gather needs {', '.join(f'{base.__name__}.{name}' for name in missing)} "
            f"to sync metrics exactly, which torchmetrics {torchmetrics.__version__} lacks. "
            f"It is tested with torchmetrics {_TESTED_VERSIONS}: install one of those."
        )


def is_stock(cls: type) -> bool:
    """Whether torchmetrics defines this class. It keeps no list of them to look in."""
    return cls.__module__.partition(".")[0] == torchmetrics.__name__


def has_stock_sync(cls: type[Metric]) -> bool:
    """Whether ``cls`` syncs as torchmetrics does, so that one gather can take over."""
    # Detection metrics extend `_sync_dist` only to send tuples, which a gather takes too.
    return is_stock(next(base for base in cls.__mro__ if "_sync_dist" in vars(base))) and all(
        getattr(cls, name) is getattr(Metric, name)
        for name in ("sync", "unsync", "sync_context", "_wrap_compute")
    )
