"""Real Trainers on the pool's live ranks, which adopt the pool's process group."""

import contextlib
import logging
import warnings

import lightning as L
import pytorch_lightning as pl
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities.core import rank_zero
from pytorch_lightning.plugins import environments

from lightning_gather.strategies import GatherDDPStrategy
from lightning_gather.strategies.pl import GatherDDPStrategy as GatherDDPStrategyOfPL
from tests.ranks import GROUP_TIMEOUT

STRATEGIES = {"ours": GatherDDPStrategy, "stock": DDPStrategy}


class LiveRanks(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class LiveRanksOfPL(environments.LightningEnvironment):
    creates_processes_externally, local_rank = True, LiveRanks.local_rank


def make_trainer(strategy="ours", package=L.pytorch, **options):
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
            kind = GatherDDPStrategyOfPL if package is pl else STRATEGIES[strategy]
            strategy = kind(timeout=GROUP_TIMEOUT)
        ranks = LiveRanksOfPL() if package is pl else LiveRanks()
        options |= {"devices": dist.get_world_size(), "strategy": strategy, "plugins": ranks}
    return package.Trainer(**options)


@contextlib.contextmanager
def sharding_warnings():
    """Collect the warnings of this package, and Lightning's about repeated samples."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    texts = (str(warning.message) for warning in caught)
    messages += [text for text in texts if text.startswith(("Gather", "Using `Distributed"))]


@contextlib.contextmanager
def notices():
    """Collect what the strategy says in Lightning's log."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = rank_zero.log  # of the package that was imported last
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
    messages[:] = [text for text in messages if text.startswith("Gather")]
