"""The mixin that gives any parallel strategy checked collectives and one process's results."""

import contextlib
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from lightning_gather._comm import LOCAL, current_step, get_context, make_context, use_context
from lightning_gather._lightning import group_timeout, has_global_batches, layers_left_unconverted
from lightning_gather._sharding import checksum
from lightning_gather._torch_internals import never_compiled
from lightning_gather.metrics import count_copied_states_once
from lightning_gather.strategies._checkpointing import CheckpointMixin
from lightning_gather.strategies._direct_calls import DirectCalls
from lightning_gather.strategies._metrics import (
    find_metrics,
    fuse_for_trainer,
    fused_at_first_sync,
    unshare_states,
)
from lightning_gather.strategies._parts import Options, Parts
from lightning_gather.strategies._run import drawing
from lightning_gather.strategies._training import check_rows


class GatherStrategyMixin(CheckpointMixin):
    """Put this in front of a parallel strategy: ``class Mine(GatherStrategyMixin, DDPStrategy)``.

    In every stage, step k is then one process's k-th batch at W times the loader's batch size.
    This package's collectives go among the data-parallel ranks: CUDA tensors through the strategy's
    NCCL group, and headers and CPU data through a gloo group beside it.

    Args:
        exact_eval: Count each sample once in validation, test and prediction.
        fuse_metrics: Apply ``fuse_sync`` to the metrics of the module and of the callbacks.
        exact_train: Count each training sample once an epoch, and give each step one process's
            gradient. False leaves training's loaders, gradients, draws and layers to Lightning.
        sync_logs: By default, what the steps log is joined over the ranks, and all take rank 0's
            value of what is logged at an epoch's end. True reduces that too. With False only
            ``sync_dist=True`` syncs a value.
        side_group: Make the gloo group. Without it, headers and CPU data go through the GPU, and
            each call waits for the device.
        seed_draws: Seed each sample's augmentations by its place in the epoch, and give each rank
            its own random numbers in a step.
        sync_batchnorm: Let BatchNorm layers in a training step see the rows of all ranks.
        args, kwargs: For the strategy behind the mixin.
    """

    # For pickles from before these options.
    exact_train = side_group = seed_draws = sync_batchnorm = True
    sync_logs: bool | None = None

    def __init__(
        self,
        *args: Any,
        exact_eval: bool = True,
        fuse_metrics: bool = True,
        exact_train: bool = True,
        sync_logs: bool | None = None,
        side_group: bool = True,
        seed_draws: bool = True,
        sync_batchnorm: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.exact_eval = exact_eval
        self.fuse_metrics = fuse_metrics
        self.exact_train = exact_train
        self.sync_logs = sync_logs
        self.side_group = side_group
        self.seed_draws = seed_draws
        self.sync_batchnorm = sync_batchnorm
        self._installed = contextlib.ExitStack()
        self._data_parallel_group: ProcessGroup | None = None  # None for the world
        self._warned: set[str] = set()

    @property
    def in_stand_in_step(self) -> bool:
        """Whether this rank's batch is a repeat that only keeps it in step with the others.

        Metric updates, logs and outputs are dropped for you. Ask this before other side effects.
        """
        return current_step().is_stand_in

    @property
    def launcher(self) -> Any:
        """One process needs none, and Lightning would refuse its launcher in a notebook."""
        launcher, cluster = super().launcher, self.cluster_environment
        if launcher is None or launcher.is_interactive_compatible or cluster is None:
            return launcher
        is_alone = len(self.parallel_devices or ()) * self.num_nodes == 1
        return None if is_alone and not cluster.creates_processes_externally else launcher

    def set_batch_size(self, rows: int) -> None:
        """State how many rows this rank's loss is a mean over: its samples, or its tokens.

        Call it in ``training_step``, before any ``manual_backward``. It does not communicate, and
        has no effect without ``exact_train``.
        """
        rows = check_rows(rows)
        if (training := self._exact_training) is not None:
            training.steps.stated_rows = rows

    def setup_environment(self) -> None:
        super().setup_environment()
        self._uninstall()
        peer_sets = None
        if (mesh := getattr(self, "device_mesh", None)) is not None:
            # Tensor-parallel ranks hold the same samples, so they must not gather from each other.
            self._data_parallel_group = mesh["data_parallel"].get_group()
            along = mesh.mesh.movedim(mesh.mesh_dim_names.index("data_parallel"), -1)
            peer_sets = along.reshape(-1, along.shape[-1]).tolist()
        group, timeout = self._data_parallel_group, group_timeout(self)
        made = make_context(group, self.root_device, timeout, peer_sets, self.side_group)
        comm = self._installed.enter_context(use_context(self._installed.enter_context(made)))
        # Now, since the module's setup hook may already ask for the number of steps.
        if (module := getattr(self, "lightning_module", None)) is not None:  # Fabric has none
            options = Options(*(getattr(self, name) for name in Options._fields))
            self._parts = Parts(module.trainer, comm, options, self._warn)
            self._installed.enter_context(self._parts.installed())

    def setup(self, trainer: Trainer) -> None:
        unshare_states(find_metrics(trainer, fuse=self.fuse_metrics))
        if self.fuse_metrics:
            self._installed.enter_context(fused_at_first_sync())
        training = self._exact_training
        joins_layers = training is not None and self.sync_batchnorm
        with layers_left_unconverted(self) if joins_layers else contextlib.nullcontext():
            super().setup(trainer)
        count_copied_states_once(trainer.lightning_module, checksum)
        if self._parts is not None:
            self._parts.finish_setup()

    def setup_module(self, module: Module) -> Any:
        """Fabric's way in."""
        self._fuse(module)
        return super().setup_module(module)

    def setup_module_and_optimizers(self, module: Module, *args: Any, **kwargs: Any) -> Any:
        """Fabric's other way in, which with DeepSpeed does not pass ``setup_module``."""
        self._fuse(module)
        return super().setup_module_and_optimizers(module, *args, **kwargs)  # type: ignore[misc]

    def process_dataloader(self, dataloader: Any) -> Any:
        if self._parts and self._parts.refuses_global_batches and has_global_batches(dataloader):
            raise ValueError(
                "A GlobalBatchSampler gives the ranks parts of different sizes, which only exact "
                "training weighs. Remove exact_train=False, or the sampler."
            )
        return super().process_dataloader(dataloader)

    def batch_to_device(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().batch_to_device(*args, **kwargs)
        finally:
            if self._parts is not None:
                self._parts.run.end_transfer()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if (training := self._exact_training) is not None:
            return training.steps.training_step(super().training_step, *args, **kwargs)
        output = super().training_step(*args, **kwargs)
        if self._parts is not None and self._parts.logs is not None:
            self._parts.logs.end_training_step()
        return output

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        if (training := self._exact_training) is None:
            return super().backward(*args, **kwargs)
        return training.steps.backward(super().backward, *args, **kwargs)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        if (training := self._exact_training) is None:
            return super().optimizer_step(*args, **kwargs)
        return training.steps.optimizer_step(super().optimizer_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with drawing(own=True):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with drawing(own=True):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with drawing(own=True):
            return super().predict_step(*args, **kwargs)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._fuse_all_metrics()
        if (training := self._exact_training) is not None:
            training.start()

    def on_train_end(self) -> None:
        super().on_train_end()
        if (training := self._exact_training) is not None:
            training.check_replicas()

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._start_evaluation()
        if self._parts is not None:
            self._parts.start_validation()

    def on_test_start(self) -> None:
        super().on_test_start()
        self._start_evaluation()

    def on_predict_start(self) -> None:
        super().on_predict_start()
        self._start_evaluation()

    def on_validation_end(self) -> None:
        super().on_validation_end()
        if self._parts is not None:
            self._parts.end_validation()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self._parts is not None:
            self._parts.explain(exception)

    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            self._uninstall()

    @never_compiled
    def all_gather(
        self, tensor: Tensor, group: Any | None = None, sync_grads: bool = False
    ) -> Tensor:
        """Stack the tensors of the data-parallel ranks, or of a smaller ``group``.

        Every rank must call this, and all raise if a shape or dtype differs. With ``sync_grads``
        the backward pass sums over ranks and hands each rank its own entry.
        """
        comm = get_context(group)
        if comm is LOCAL:  # no process group
            return super().all_gather(tensor, group, sync_grads)
        if comm.size == self.world_size:  # Lightning passes the world where the user passed None
            comm = get_context()
        calls = self._parts.run.direct_calls if self._parts else DirectCalls(comm, self._warn)
        return calls.gather_and_stack(comm, tensor, sync_grads)

    def reduce(self, tensor: Any, group: Any | None = None, reduce_op: Any = "mean") -> Any:
        """As the strategy's own, with what ``self.log(sync_dist=True)`` needs to be exact."""
        if isinstance(reduce_op, str) and isinstance(tensor, Tensor):
            # It divides by the mean number of samples on a rank, which must not be rounded down.
            if reduce_op.lower() in ("mean", "avg") and tensor.dtype in (torch.int32, torch.int64):
                tensor = tensor.double()
            if group is None:
                group = self._data_parallel_group  # or a sum would count each replica
        return super().reduce(tensor, group, reduce_op)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Register nothing: the inherited method would claim the host's names a second time."""

    def _start_evaluation(self) -> None:
        if not self.exact_eval:  # which looks for the metrics itself
            self._fuse_all_metrics()

    def _fuse(self, owner: Module) -> None:
        if self.fuse_metrics:
            fuse_for_trainer(owner)

    def _fuse_all_metrics(self) -> None:
        assert self.lightning_module is not None
        if self.fuse_metrics:
            find_metrics(self.lightning_module.trainer, fuse=True)

    def _warn(self, text: str, topic: str | None = None) -> None:
        """Once for each topic, or else text, over all runs of the Trainer."""
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            warnings.warn(f"{type(self).__name__} {text}.", stacklevel=1)

    def _uninstall(self) -> None:
        if (training := self._exact_training) is not None:
            self._last_progress = training.progress
        self._parts = self._data_parallel_group = None
        self._installed.close()
