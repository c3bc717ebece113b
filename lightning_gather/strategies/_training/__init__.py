"""Training in which each step is one process's."""

from lightning_gather.strategies._training._advice import add_advice
from lightning_gather.strategies._training._checkpoints import (
    Progress,
    load_metric_states,
    save_metric_states,
)
from lightning_gather.strategies._training._epochs import Training
from lightning_gather.strategies._training._steps import check_rows

__all__ = [
    "Progress",
    "Training",
    "add_advice",
    "check_rows",
    "load_metric_states",
    "save_metric_states",
]
