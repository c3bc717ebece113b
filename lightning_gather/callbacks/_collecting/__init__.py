"""Takes what each step returns, and finds the place of its rows in one process's order."""

from lightning_gather.callbacks._collecting._callback import CollectingCallback, context_of
from lightning_gather.callbacks._collecting._collector import (
    Collector,
    Selection,
    StepOutputs,
    positions_of,
)
from lightning_gather.callbacks._collecting._in_memory import MemoryCollector
from lightning_gather.callbacks._collecting._ordering import (
    PADDING,
    UNKNOWN_ORDER,
    as_id_type,
    in_order,
    plain_value,
)

__all__ = [
    "PADDING",
    "UNKNOWN_ORDER",
    "CollectingCallback",
    "Collector",
    "MemoryCollector",
    "Selection",
    "StepOutputs",
    "as_id_type",
    "context_of",
    "in_order",
    "plain_value",
    "positions_of",
]
