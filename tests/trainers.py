"""Real Trainers on the pool's live ranks, which adopt the pool's process group."""

import contextlib
import warnings

import lightning as L
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lightning_gather.strategies import GatherDDPStrategy
from tests.ranks import GROUP_TIMEOUT

STRATEGIES = {"ours": GatherDDPStrategy, "stock": DDPStrategy}


class LiveRanks(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


def make_trainer(strategy="ours", **options):
    """On the ranks of the process group, or on one device where there is none."""
    options = {
        "accelerator": "cpu",
        "devices": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "max_epochs": 1,
    } | options
    if dist.is_initialized() and strategy is not None:
        if isinstance(strategy, str):
            strategy = STRATEGIES[strategy](timeout=GROUP_TIMEOUT)
        options |= {"devices": dist.get_world_size(), "strategy": strategy, "plugins": LiveRanks()}
    return L.Trainer(**options)


@contextlib.contextmanager
def sharding_warnings():
    """Collect the warnings of this package, and Lightning's about repeated samples."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    texts = (str(warning.message) for warning in caught)
    messages += [text for text in texts if text.startswith(("Gather", "Using `Distributed"))]
