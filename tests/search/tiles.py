import contextlib
from unittest import mock

from lightning_gather._search import _blocks
from lightning_gather._similarity import _maxsim_scorer, _screening, _selection, _topk


@contextlib.contextmanager
def small_tiles(screened=False):
    """Make a small search span several blocks, strips of queries and tiles, and sift each tile.

    With ``screened``, float32 is screened on any CPU.
    """
    limits = _maxsim_scorer._Limits((48, 48), 48, 2**20, 2**10)
    with (
        mock.patch.multiple(_maxsim_scorer, _CPU_LIMITS=limits, _ACCELERATOR_LIMITS=limits),
        mock.patch.multiple(_topk, _CPU_TILE=(96, 48), _ACCELERATOR_TILE=(96, 48)),
        mock.patch.multiple(_topk, _SCREENED_FROM=(0, 0, 0), has_fast_bfloat16=lambda _: screened),
        mock.patch.object(_screening, "_DENSE_SHARE", 1 / 4),
        mock.patch.object(_selection, "GROUP_SIZE", 2),
        mock.patch.multiple(_blocks, _BLOCK_QUERIES=60, _MERGED_SCORES=4000),
    ):
        yield
