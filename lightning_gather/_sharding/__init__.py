"""One process's batches, dealt to the ranks. It imports no Lightning.

A dealer turns a loader into steps: a map-style one through an ``Order`` and an ``EpochPlan``, and a
stream as it goes. All else reads the ``Step``, and checkpoints hold a ``Cursor``.
"""

from lightning_gather._sharding._checksums import checksum
from lightning_gather._sharding._combining import Epoch, make_dealer
from lightning_gather._sharding._cursor import Cursor
from lightning_gather._sharding._dealer import Dealer, Settings, Start
from lightning_gather._sharding._global_batches import GlobalBatches, stock_plan
from lightning_gather._sharding._loader import OwnLoop
from lightning_gather._sharding._objects import broadcast_object, gather_objects
from lightning_gather._sharding._order import length_of
from lightning_gather._sharding._passes import PlannedPass
from lightning_gather._sharding._plan import EpochPlan, split
from lightning_gather._sharding._reading import follows_its_sampler
from lightning_gather._sharding._rounds import copy_batch
from lightning_gather._sharding._sampling import is_plain_batching, is_stock_distributed_sampler
from lightning_gather._sharding._seeding import (
    StepDraws,
    draw_seed,
    export_generators,
    global_seed,
    import_generators,
    load_generators,
    save_generators,
)
from lightning_gather._sharding._shown import unsharded
from lightning_gather._sharding._step import RunningStep, Share, Step, running_step
from lightning_gather._sharding._weights import Count, Weighing

__all__ = [
    "Count",
    "Cursor",
    "Dealer",
    "Epoch",
    "EpochPlan",
    "GlobalBatches",
    "OwnLoop",
    "PlannedPass",
    "RunningStep",
    "Settings",
    "Share",
    "Start",
    "Step",
    "StepDraws",
    "Weighing",
    "broadcast_object",
    "checksum",
    "copy_batch",
    "draw_seed",
    "export_generators",
    "follows_its_sampler",
    "gather_objects",
    "global_seed",
    "import_generators",
    "is_plain_batching",
    "is_stock_distributed_sampler",
    "length_of",
    "load_generators",
    "make_dealer",
    "running_step",
    "save_generators",
    "split",
    "stock_plan",
    "unsharded",
]
