"""What a checkpoint holds, beyond Lightning's counters, to resume with the next sample."""

import dataclasses
import pickle
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_gather._comm import get_world_context
from lightning_gather._lightning import Position, rewind_progress
from lightning_gather.strategies._training._streams import Snapshot

_KEY = "lightning_gather.exact_train"


@dataclasses.dataclass
class Progress:
    """Of the latest epoch. It outlives the fit, for a checkpoint that is saved afterwards."""

    epoch: int
    accumulation: int
    snapshots: Sequence[Snapshot] = ()
    dataset_epochs: list[int | None] = dataclasses.field(default_factory=list)
    length: int | None = None  # once the last step has been met
    draws: list[dict[str, int]] = dataclasses.field(default_factory=list)

    def add_to(self, checkpoint: dict[str, Any], trainer: Trainer, alone: bool) -> None:
        """Every rank must call this, unless ``alone``. Then no rank's own state is saved."""
        comm, device = get_world_context(), trainer.strategy.root_device
        by_rank, monitored = None, {}
        if not alone:
            monitored = _monitored_values(trainer)
            own = {"snapshots": list(self.snapshots), "generators": _generator_states(device)}
            with comm.preparing("save_checkpoint"):
                sent = [pickle.dumps(own)]
            by_rank = comm.gather("save_checkpoint", sent, dst=0)
        checkpoint[_KEY] = {
            "epoch": self.epoch,
            "length": self.length,
            "accumulation": self.accumulation,
            "draws": self.draws,
            "dataset_epochs": self.dataset_epochs,
            "monitored": monitored,
            "ranks": comm.size,
            "by_rank": by_rank and [pickle.loads(each) for each in by_rank],
        }


class Resume(NamedTuple):
    position: Position
    is_recorded: bool  # whether exact training made the checkpoint
    has_same_ranks: bool
    draws: list[dict[str, int]]
    dataset_epochs: list[int | None]
    monitored: dict[str, torch.Tensor]
    snapshot: Snapshot | None
    generators: dict[str, Any] | None


def prepare_resume(checkpoint: Mapping[str, Any], accumulation: int) -> Resume | None:
    """Read a checkpoint that a fit is about to restore, and correct its counters in place."""
    if "loops" not in checkpoint:
        return None
    comm, record = get_world_context(), checkpoint.get(_KEY, {})
    accumulation = record.get("accumulation", accumulation)
    position = rewind_progress(checkpoint, record.get("epoch"), record.get("length"), accumulation)
    has_same_ranks = record.get("ranks") == comm.size
    own = record["by_rank"][comm.rank] if has_same_ranks and record["by_rank"] else {}
    snapshots = [each for each in own.get("snapshots", []) if each["taken"] <= position.steps]
    return Resume(
        position,
        bool(record),
        has_same_ranks,
        record.get("draws", []),
        record.get("dataset_epochs", []),
        record.get("monitored", {}),
        snapshots[-1] if snapshots else None,
        own.get("generators"),
    )


def restore_generators(states: dict[str, Any] | None, device: torch.device) -> None:
    """So that dropout and augmentation in this process go on as they would have."""
    if states is None:
        return
    random.setstate(states["python"])
    name, keys, position, has_gauss, gauss = states["numpy"]
    np.random.set_state((name, np.array(keys, np.uint32), position, has_gauss, gauss))
    torch.set_rng_state(states["cpu"].cpu())
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type].cpu(), device)


def _monitored_values(trainer: Trainer) -> dict[str, torch.Tensor]:
    """What the plateau schedulers are about to read. Lightning saves before they step."""
    names = [each.monitor for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]
    logged = trainer.callback_metrics if names else {}  # to read them may communicate
    return {name: torch.as_tensor(value).cpu() for name, value in logged.items() if name in names}


def _generator_states(device: torch.device) -> dict[str, Any]:
    """In types that ``torch.load(weights_only=True)`` accepts."""
    name, keys, *rest = np.random.get_state()
    states = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states
