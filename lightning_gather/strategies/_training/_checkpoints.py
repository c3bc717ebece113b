"""What a checkpoint holds, beyond Lightning's counters, to resume as the uninterrupted run."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_gather._comm import get_context, get_world_context
from lightning_gather._lightning import (
    Position,
    TrainingLoop,
    go_to,
    latest_logged_values,
    loader_states,
    owes_plateau_step,
    read_position,
)
from lightning_gather._sharding import (
    Cursor,
    Dealer,
    Epoch,
    Start,
    export_generators,
    gather_objects,
    import_generators,
    load_generators,
    save_generators,
)
from lightning_gather.metrics import joined_state_dict
from lightning_gather.strategies._logs import Logs
from lightning_gather.strategies._sharded_models import holds_whole_gradients

_KEY = "lightning_gather.exact_train"
_METRICS_KEY = "lightning_gather.metric_states"
_CALL = "save_checkpoint"


@dataclasses.dataclass
class Resume:
    position: Position
    owes_plateau_step: bool
    cursors: list[Cursor]
    generators: dict[str, Any] | None
    record: Mapping[str, Any]

    @property
    def monitored(self) -> dict[str, Tensor]:
        return self.record.get("monitored", {})

    @property
    def logs(self) -> dict[str, Any]:
        return self.record.get("logs", {})

    def cursors_for(self, dealers: Sequence[Dealer]) -> list[Cursor]:
        """A checkpoint of another strategy tells only the number of steps."""
        if len(self.cursors) == len(dealers):
            return self.cursors
        ranks = self.record.get("ranks", get_context().size)
        return [Cursor(self.position.steps, ranks=ranks, is_own=None) for _ in dealers]

    def restore_dataset_epochs(self, dealers: Sequence[Dealer]) -> None:
        """The module has set them in a hook that does not run again."""
        for dealer, epoch in zip(dealers, self.record.get("dataset_epochs", ()), strict=False):
            dataset = getattr(dealer.original, "dataset", None)
            if epoch is not None and hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)  # type: ignore[union-attr]

    def restore_generators(self, device: torch.device) -> None:
        if (states := self.generators) is not None:
            load_generators(import_generators(states))
            if device.type != "cpu" and device.type in states:
                torch.get_device_module(device).set_rng_state(states[device.type].cpu(), device)

    @contextlib.contextmanager
    def within_epoch(self, trainer: Trainer, first_accumulation: int) -> Iterator[None]:
        """Bring back the gradients so far, and an accumulation that a hook set for this epoch."""
        parameters = dict(trainer.lightning_module.named_parameters())
        for name, gradient in self.record.get("gradients", {}).items():
            parameters[name].grad = gradient.to(parameters[name], copy=True)
        own = trainer.accumulate_grad_batches
        if self.record.get("first_accumulation", 1) == first_accumulation:
            trainer.accumulate_grad_batches = self.record.get("accumulation", own)
        yield
        if "first_accumulation" not in self.record:  # so it is not known who set it
            trainer.accumulate_grad_batches = own


@dataclasses.dataclass
class Progress:
    """Of the latest epoch. It outlives the fit, for a checkpoint that is saved afterwards."""

    seed: int | None
    salt: int | None
    epoch: int
    accumulation: int
    first_accumulation: int
    dataset_epochs: list[int | None]
    cursors: list[Cursor]  # unless ``running`` has later ones
    running: Epoch | None = None
    steps: int | None = None  # unless Lightning's counter has them
    length: int | None = None
    owes_step_end: bool = False
    owes_validation: bool = False
    has_ended: bool = False
    generators: dict[str, Any] | None = None  # as a validation began, which would run again

    @staticmethod
    def of(resume: Resume) -> "Progress":
        position, record = resume.position, resume.record
        return Progress(
            record.get("seed"),
            record.get("salt"),
            position.epoch,
            record.get("accumulation", 1),
            record.get("first_accumulation", 1),
            record.get("dataset_epochs", []),
            resume.cursors,
            steps=position.steps,
            length=position.steps if position.is_complete else None,
            owes_step_end=position.owes_step_end,
            owes_validation=position.owes_validation,
            has_ended=position.has_ended,
        )

    @staticmethod
    def at_start(
        start: Start,
        epoch: Epoch,
        dealers: Sequence[Dealer],
        first_accumulation: int,
        earlier: "Progress | None",
        resume: Resume | None,
    ) -> "Progress":
        datasets = (getattr(dealer.original, "dataset", None) for dealer in dealers)
        epochs = (getattr(dataset, "epoch", None) for dataset in datasets)
        return Progress(
            start.seed,
            start.salt,
            start.epoch,
            start.saves_every or 1,
            first_accumulation,
            [each if isinstance(each, int) else None for each in epochs],
            [] if earlier is None else earlier.cursors,
            epoch,
            length=epoch.length,
            owes_step_end=resume is not None and resume.position.owes_step_end,
            owes_validation=resume is not None and resume.position.owes_validation,
        )

    def keep_generators(self, device: torch.device) -> None:
        self.generators = _generator_states(device)

    def end(self, steps: int, is_cut_short: bool) -> None:
        """The loop is over. ``max_steps`` or ``should_stop`` may have ``cut`` it short."""
        if not is_cut_short:
            self.length = steps
        self.has_ended = True
        if self.running is not None and self._is_complete(steps):
            self.cursors, self.running = self.running.cursors(steps, is_complete=True), None
        self.steps = steps

    def settle(self, steps: int) -> None:
        """The fit is over. Let go of the loaders, and go back to the start of an accumulation."""
        if self.running is not None:
            self.steps, is_complete = steps, self._is_complete(steps)
            if lost := 0 if is_complete else steps % self.accumulation:
                self.steps, self.owes_step_end, self.owes_validation = steps - lost, False, False
            if self.steps:
                self.cursors = self.running.cursors(self.steps, is_complete)
            self.running = None

    def add_to(
        self,
        checkpoint: dict[str, Any],
        trainer: Trainer,
        alone: bool,
        loop: TrainingLoop | None = None,
        logs: Logs | None = None,
    ) -> None:
        """Every rank must call this, unless ``alone``. After the fit there is no loop."""
        steps = loop.steps_processed if loop and self.steps is None else self.steps or 0
        is_complete = self._is_complete(steps)
        pending = 0 if is_complete else steps % self.accumulation
        gradients = None
        if pending and loop is not None and not (alone or loop.is_within_step):
            gradients = _averaged_gradients(trainer)
        lost = pending if gradients is None else 0  # these steps must be taken again
        owed = (self.owes_step_end and not lost, self.owes_validation and not lost)
        position = Position(self.epoch, steps - lost, is_complete, *owed, self.has_ended)
        cursors = self.cursors
        if self.running is not None and position.steps:
            cursors = self.running.cursors(position.steps, is_complete)
        own: dict[str, Any] = {"cursors": [cursor.state_dict() for cursor in cursors]}
        if not alone:
            own["generators"] = self.generators or _generator_states(trainer.strategy.root_device)
        comm, logged = get_world_context(), latest_logged_values(trainer).items()
        checkpoint[_KEY] = {
            "position": position._asdict(),
            "seed": self.seed,
            "salt": self.salt,
            "accumulation": self.accumulation,
            "first_accumulation": self.first_accumulation,
            "dataset_epochs": self.dataset_epochs,
            "gradients": gradients or {},
            "logs": logs.export() if logs and position.resumes_within and not alone else {},
            "monitored": {name: x.detach().cpu() for name, x in logged if isinstance(x, Tensor)},
            "ranks": comm.size,
            "by_rank": [own] if alone else gather_objects(comm, _CALL, own),
        }

    def _is_complete(self, steps: int) -> bool:
        return self.length is not None and steps >= self.length


def read_checkpoint(checkpoint: Mapping[str, Any], trainer: Trainer) -> Resume:
    """For a fit that is about to restore ``checkpoint``, whose counters it corrects in place."""
    comm, record = get_world_context(), checkpoint.get(_KEY, {})
    if "position" in record:
        position = Position(**record["position"])
    else:
        accumulation = record.get("accumulation", trainer.accumulate_grad_batches)
        position = read_position(
            checkpoint, record.get("epoch"), record.get("length"), accumulation
        )
        record = _from_0_2_0(record, position) if record else _from_lightning(checkpoint, position)
    owes = owes_plateau_step(checkpoint, position)
    go_to(checkpoint, position)
    by_rank = record.get("by_rank") or [{}]
    has_own = len(by_rank) == comm.size
    own = by_rank[comm.rank if has_own else 0]
    cursors = [Cursor(**each) for each in own.get("cursors", ())]
    for cursor in () if has_own else cursors:
        if cursor.is_own and (comm.rank or cursor.ranks != comm.size):
            cursor.snapshot = cursor.batches = None  # they were rank 0's alone
    return Resume(position, owes, cursors, own.get("generators"), record)


def _from_lightning(checkpoint: Mapping[str, Any], position: Position) -> dict[str, Any]:
    """Lightning gives all ranks the loaders' states of rank 0."""
    place = {"steps": position.steps, "is_complete": position.is_complete, "is_own": None}
    place["ranks"] = get_context().size
    cursors = [
        place | {"snapshot": {"taken": position.steps, "state": state}}
        for state in (loader_states(checkpoint) if position.resumes_within else ())
    ]
    return {"by_rank": [{"cursors": cursors}]}


def _from_0_2_0(record: Mapping[str, Any], position: Position) -> dict[str, Any]:
    """That release kept the draws of all samplers, or else the states of all streams."""
    common = {"is_complete": position.is_complete, "ranks": record["ranks"]}
    steps, by_rank = position.steps, []
    is_own = None if record["ranks"] == get_world_context().size else True
    for own in record["by_rank"] or [{}]:
        cursors = [
            common
            | {"steps": steps, "epoch": x["epoch"], "draws": x["count"], "checksum": x["checksum"]}
            for x in record["draws"]
        ]
        snapshots = [each for each in own.get("snapshots", ()) if each["taken"] <= steps]
        for last in snapshots[-1:]:
            # A state from after the stream's end stands for the next epoch's start.
            batches = last["taken"] if last["is_done"] else steps
            cursors = [
                common
                | {"steps": steps, "is_own": is_own, "batches": batches}
                | {"snapshot": {"taken": last["taken"], "state": state, "is_over": last["is_done"]}}
                for state in last["states"]
            ]
        by_rank.append({"cursors": cursors, "generators": own.get("generators")})
    seed = record["draws"][0]["seed"] if record["draws"] else None
    return {**record, "seed": seed, "by_rank": by_rank}


def save_metric_states(module: LightningModule) -> dict[str, Any]:
    """The entry for a checkpoint of a strategy that drops the module's own ``state_dict``."""
    return {_METRICS_KEY: joined_state_dict(module)}


def load_metric_states(module: LightningModule, checkpoint: Mapping[str, Any]) -> None:
    for key, state in checkpoint.get(_METRICS_KEY, {}).items():
        path, _, name = key.rpartition(".")
        metric = module.get_submodule(path)
        moved = (
            [x.to(metric.device) for x in state]
            if isinstance(state, list)
            else state.to(metric.device)
        )
        setattr(metric, name, moved)


def _averaged_gradients(trainer: Trainer) -> dict[str, Tensor] | None:
    """Those of an unfinished accumulation, which any number of ranks can go on adding to."""
    comm, named = get_context(), trainer.lightning_module.named_parameters()
    if not holds_whole_gradients(trainer.strategy):
        return None
    own = {name: each.grad for name, each in named if each.grad is not None}
    if any(comm.handshake(_CALL, any(each.is_sparse for each in own.values()))):
        return None
    summed = comm.reduce_tree(_CALL, {name: each.cpu() for name, each in own.items()})
    return {name: each / comm.size for name, each in (summed or {}).items()}


def _generator_states(device: torch.device) -> dict[str, Any]:
    states = export_generators(save_generators())
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states
