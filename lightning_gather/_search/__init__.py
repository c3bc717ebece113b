"""Exact search in a corpus that stays spread over the ranks.

``search`` is public. The other names serve the metrics that rank embeddings.
"""

from lightning_gather._search._blocks import Exclusions, SearchResult, search_in_blocks
from lightning_gather._search._corpus import Corpus
from lightning_gather._search._inputs import (
    as_numbers,
    check_embeddings,
    is_count,
    read_id_sets,
)
from lightning_gather._search._search import search
from lightning_gather._search._shards import Shard, check_widths, describe_shards

__all__ = [
    "Corpus",
    "Exclusions",
    "SearchResult",
    "Shard",
    "as_numbers",
    "check_embeddings",
    "check_widths",
    "describe_shards",
    "is_count",
    "read_id_sets",
    "search",
    "search_in_blocks",
]
