"""Exact search in a corpus that stays spread over the ranks.

``search`` is public. The other names serve the metrics that rank embeddings.
"""

from lightning_gather._search._blocks import Exclusions, SearchResult, search_in_blocks
from lightning_gather._search._corpus import Corpus
from lightning_gather._search._inputs import (
    Score,
    as_numbers,
    check_embeddings,
    check_score,
    is_count,
    read_id_sets,
    read_side,
)
from lightning_gather._search._search import search
from lightning_gather._search._shards import Shard, check_widths, describe_shards

__all__ = [
    "Corpus",
    "Exclusions",
    "Score",
    "SearchResult",
    "Shard",
    "as_numbers",
    "check_embeddings",
    "check_score",
    "check_widths",
    "describe_shards",
    "is_count",
    "read_id_sets",
    "read_side",
    "search",
    "search_in_blocks",
]
