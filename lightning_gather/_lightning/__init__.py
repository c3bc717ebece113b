"""Every patch and private name of Lightning, and the layout of loaders over the ranks.

Each file declares its private names with ``uses``, and ``check_names`` looks for them at setup.
"""

from lightning_gather._lightning._empty_ranks import empty_ranks_kept_in_step
from lightning_gather._lightning._layout import (
    Layout,
    cut,
    find_layout,
    may_stray_from_sampler,
    strided_layout,
    unwrapped_batches,
)
from lightning_gather._lightning._loaders import (
    combining_mode,
    evaluation_loaders_changed,
    global_batches_kept,
    own_draw,
    running_loaders,
    with_batch_sampler,
)
from lightning_gather._lightning._loops import (
    FetchedBatch,
    RunningLoop,
    group_timeout,
    keeps_predictions,
)
from lightning_gather._lightning._names import check_names, enclosed, overridden, preceded, require
from lightning_gather._lightning._progress import Position, rewind_progress
from lightning_gather._lightning._results import (
    LogEntry,
    LogOptions,
    LoopResults,
    before_logs_are_read,
    loop_results,
    step_keys,
)
from lightning_gather._lightning._samplers import (
    is_plain_batching,
    is_striding,
    wrapped_sampler,
)
from lightning_gather._lightning._signals import signals_intercepted, sigterm_broadcast_skipped
from lightning_gather._lightning._skipping import DrawnLoader, first_batches_skipped
from lightning_gather._lightning._training_data import (
    replace_wrapped_sampler,
    shards_loaders,
    training_lengths_agreed,
    training_loaders_replaced,
)
from lightning_gather._lightning._training_loop import (
    TrainingLoop,
    losses_withheld,
    training_epochs_run_by,
)

__all__ = [
    "DrawnLoader",
    "FetchedBatch",
    "Layout",
    "LogEntry",
    "LogOptions",
    "LoopResults",
    "Position",
    "RunningLoop",
    "TrainingLoop",
    "before_logs_are_read",
    "check_names",
    "combining_mode",
    "cut",
    "empty_ranks_kept_in_step",
    "enclosed",
    "evaluation_loaders_changed",
    "find_layout",
    "first_batches_skipped",
    "global_batches_kept",
    "group_timeout",
    "is_plain_batching",
    "is_striding",
    "keeps_predictions",
    "loop_results",
    "losses_withheld",
    "may_stray_from_sampler",
    "overridden",
    "own_draw",
    "preceded",
    "replace_wrapped_sampler",
    "require",
    "rewind_progress",
    "running_loaders",
    "shards_loaders",
    "signals_intercepted",
    "sigterm_broadcast_skipped",
    "step_keys",
    "strided_layout",
    "training_epochs_run_by",
    "training_lengths_agreed",
    "training_loaders_replaced",
    "unwrapped_batches",
    "with_batch_sampler",
    "wrapped_sampler",
]
