"""Check code on several CPU ranks against one process. This needs neither pytest nor a GPU."""

from lightning_gather.testing._run import run_on_ranks
from lightning_gather.testing._same import assert_same_on_ranks

__all__ = ["assert_same_on_ranks", "run_on_ranks"]
