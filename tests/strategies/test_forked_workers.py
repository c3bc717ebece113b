"""A DataLoader's worker inherits what earlier runs have left to the garbage collector."""

import gc

from torch.utils.data import DataLoader

from tests.strategies.training.models import Towers, fit, strategy


def collect_garbage(worker):
    gc.collect()


def fork_after_a_fit():
    gc.collect()  # what earlier tests have left in this process
    gc.disable()
    try:
        for exact in False, True:
            fit(Towers(), DataLoader(range(4), 2), using=strategy(exact_train=exact))
        loader = DataLoader(range(1), num_workers=1, timeout=20, worker_init_fn=collect_garbage)
        assert len(list(loader)) == 1
    finally:
        gc.enable()


def test_a_worker_does_not_free_a_finished_fits_group(ranks):
    ranks.run(fork_after_a_fit, world=2)
