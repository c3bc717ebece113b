"""torchmetrics metrics whose states join exactly over updates and ranks.

The names that are imported here but are not in ``__all__`` serve the strategies.
"""

from lightning_gather._moved import keep_importable
from lightning_gather.metrics._fuse import fetched_together as fetched_together
from lightning_gather.metrics._fuse import fuse_sync
from lightning_gather.metrics._gather_metric import GatherMetric
from lightning_gather.metrics._ranking import EmbeddingRetrieval, KNNAccuracy, _entries
from lightning_gather.metrics._sync import JointSync as JointSync
from lightning_gather.metrics._sync import NoDataError, _lists
from lightning_gather.metrics._sync import count_copied_states_once as count_copied_states_once
from lightning_gather.metrics._sync import count_loaded_states_once as count_loaded_states_once
from lightning_gather.metrics._sync import has_joint_sync as has_joint_sync
from lightning_gather.metrics._sync import joined_state_dict as joined_state_dict

__all__ = ["EmbeddingRetrieval", "GatherMetric", "KNNAccuracy", "fuse_sync"]

keep_importable(f"{__name__}._knn", KNNAccuracy=KNNAccuracy)
keep_importable(f"{__name__}._lists", _OwnList=_lists._OwnList, _Ungroupable=_lists._Ungroupable)
keep_importable(f"{__name__}._retrieval", EmbeddingRetrieval=EmbeddingRetrieval)
keep_importable(
    f"{__name__}._scores", Scores=_entries.Entries, _Score=_entries._Entry, _Kept=_entries._Cached
)
keep_importable(f"{__name__}._syncing", NoDataError=NoDataError)
