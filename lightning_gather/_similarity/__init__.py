"""Tiles of a score matrix. It knows of no ranks."""

from lightning_gather._similarity._selection import select_best, sort_best_first
from lightning_gather._similarity._topk import MaskedPairs, TopK, choose_tile, topk

__all__ = ["MaskedPairs", "TopK", "choose_tile", "select_best", "sort_best_first", "topk"]
