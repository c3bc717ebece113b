"""Every patch and private name of Lightning.

Each file declares its private names with ``uses``, and ``check_names`` looks for them at setup.
"""

from lightning_gather._lightning._ddp import (
    buffers_taken_from,
    group_timeout,
    layers_left_unconverted,
    returns_state_to_parent,
    sync_buffers,
)
from lightning_gather._lightning._empty_ranks import empty_ranks_kept_in_step
from lightning_gather._lightning._evaluation_loops import (
    DealtEvaluation,
    dealt_evaluation,
    keeps_predictions,
)
from lightning_gather._lightning._hooks import runs_user_code
from lightning_gather._lightning._loaders import (
    Fetched,
    MakeDealer,
    has_global_batches,
    is_dealt,
    limited,
    loaders_dealt,
    running_loaders,
    shards_loaders,
    unwrapped_batches,
    wrapped_sampler,
)
from lightning_gather._lightning._names import (
    Wrapper,
    check_names,
    enclosed,
    overridden,
    preceded,
    require,
    wrapped,
)
from lightning_gather._lightning._progress import (
    Position,
    go_to,
    loader_states,
    owes_plateau_step,
    read_position,
)
from lightning_gather._lightning._results import (
    LogEntry,
    LogOptions,
    LoopResults,
    has_collected_all_loaders,
    is_logging_step,
    latest_logged_values,
    loop_results,
    moments_told,
    monitors_this_step,
    step_keys,
)
from lightning_gather._lightning._signals import signals_intercepted, sigterm_exception
from lightning_gather._lightning._training_loop import (
    TrainingLoop,
    loader_states_left_out,
    losses_withheld,
    step_run_by,
)

__all__ = [
    "DealtEvaluation",
    "Fetched",
    "LogEntry",
    "LogOptions",
    "LoopResults",
    "MakeDealer",
    "Position",
    "TrainingLoop",
    "Wrapper",
    "buffers_taken_from",
    "check_names",
    "dealt_evaluation",
    "empty_ranks_kept_in_step",
    "enclosed",
    "go_to",
    "group_timeout",
    "has_collected_all_loaders",
    "has_global_batches",
    "is_dealt",
    "is_logging_step",
    "keeps_predictions",
    "latest_logged_values",
    "layers_left_unconverted",
    "limited",
    "loader_states",
    "loader_states_left_out",
    "loaders_dealt",
    "loop_results",
    "losses_withheld",
    "moments_told",
    "monitors_this_step",
    "overridden",
    "owes_plateau_step",
    "preceded",
    "read_position",
    "require",
    "returns_state_to_parent",
    "running_loaders",
    "runs_user_code",
    "shards_loaders",
    "signals_intercepted",
    "sigterm_exception",
    "step_keys",
    "step_run_by",
    "sync_buffers",
    "unwrapped_batches",
    "wrapped",
    "wrapped_sampler",
]
