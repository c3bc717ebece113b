"""A gather metric that shows its states, and batches for it."""

import torch

from lightning_gather import Rows
from lightning_gather.metrics import GatherMetric


class Echo(GatherMetric):
    """Returns its gather states as `compute` sees them."""

    fails = False

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_gather_state("ids", persistent=True)
        self.add_gather_state("details", persistent=True)

    def update(self, ids, details):
        self.ids.append(ids)
        if details == "refused":
            raise ValueError("refused")
        self.details.append(details)

    def compute(self):
        if self.fails:
            raise ZeroDivisionError
        return {"ids": self.ids, "details": self.details}


class QuickEcho(Echo):
    full_state_update = False


def batch(*ids):
    details = {"name": [f"n{i}" for i in ids], "boxes": Rows(torch.ones(i + 2, 2) for i in ids)}
    return {"ids": torch.tensor(ids, dtype=torch.int32), "details": details}


def updated(updates, cls=Echo, **options):
    metric = cls(**options)
    for ids in updates:
        metric.update(**batch(*ids))
    return metric
