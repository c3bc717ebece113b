"""The mixin that gives any parallel strategy checked collectives and one device's results."""

import contextlib
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from lightning_gather._comm import LOCAL, current_step, get_context, make_context, use_context
from lightning_gather._lightning import check_names, global_batches_kept, group_timeout
from lightning_gather._torch_internals import never_compiled
from lightning_gather.strategies._evaluation import (
    ExactEvaluation,
    add_advice,
    warn_of_sent_stand_in,
)
from lightning_gather.strategies._logs import LogsByName, add_logging_advice
from lightning_gather.strategies._metrics import find_metrics, fuse_for_trainer, fused_at_first_sync
from lightning_gather.strategies._sharded_models import ShardedModelMixin
from lightning_gather.strategies._stacking import gather_and_stack
from lightning_gather.strategies._training import TrainingMixin


class GatherStrategyMixin(TrainingMixin, ShardedModelMixin):
    """Put this in front of a parallel strategy: ``class Mine(GatherStrategyMixin, DDPStrategy)``.

    While the Trainer runs, this package's collectives go among the data-parallel ranks: CUDA
    tensors through the strategy's NCCL group, and headers and CPU data through a gloo group beside
    it. The mixin destroys only that gloo group.

    Args:
        exact_eval: Shard validation, test and prediction with no repeated sample and the same
            number of steps on every rank. Training keeps Lightning's sampler, and so does Fabric,
            which does not say what a loader is for.
        fuse_metrics: Apply ``fuse_sync`` to the metrics of the module and of the callbacks.
        exact_train: Count each training sample once an epoch, and give each step the gradient of
            one process on the ranks' joined batches.
        sync_logs: Reduce every epoch-level value of ``self.log`` over the ranks, as with
            ``sync_dist=True``. Without it, early stopping on such a value follows rank 0's samples.
        side_group: Make the gloo group. Without it, headers and CPU data go through the GPU, and
            each call waits for the device.
        args, kwargs: For the strategy behind the mixin.
    """

    # For pickles from before these options.
    exact_train = sync_logs = False
    side_group = True
    _logs: LogsByName | None = None

    def __init__(
        self,
        *args: Any,
        exact_eval: bool = True,
        fuse_metrics: bool = True,
        exact_train: bool = False,
        sync_logs: bool = False,
        side_group: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.exact_eval = exact_eval
        self.fuse_metrics = fuse_metrics
        self.exact_train = exact_train
        self.sync_logs = sync_logs
        self.side_group = side_group
        self._installed = contextlib.ExitStack()
        self._evaluation: ExactEvaluation | None = None
        self._data_parallel_group: ProcessGroup | None = None  # None for the world
        self._warned: set[str] = set()

    @property
    def in_stand_in_step(self) -> bool:
        """Whether this rank's batch is a repeat that only keeps it in step with the others.

        Metric updates, logs and outputs are dropped for you. Ask this before other side effects.
        """
        return current_step().is_stand_in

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
        self._installed.enter_context(use_context(self._installed.enter_context(made)))
        self._installed.enter_context(self._training_installed(self._warn))

    def setup(self, trainer: Trainer) -> None:
        check_names(trainer)
        self._fuse_all_metrics()
        if self.fuse_metrics:
            self._installed.enter_context(fused_at_first_sync())
        self._installed.enter_context(global_batches_kept(trainer))
        comm = get_context()
        if self.exact_eval and comm.size > 1:
            self._evaluation = ExactEvaluation(trainer, comm, self.fuse_metrics, self._warn)
            self._installed.enter_context(self._evaluation.installed())
        if trainer.world_size > 1:
            self._logs = LogsByName(trainer, comm, self.sync_logs)
            self._installed.enter_context(self._logs.installed())
        super().setup(trainer)

    def setup_module(self, module: Module) -> Any:
        """Fabric's way in."""
        self._fuse(module)
        return super().setup_module(module)  # type: ignore[misc]

    def setup_module_and_optimizers(self, module: Module, *args: Any, **kwargs: Any) -> Any:
        """Fabric's other way in, which with DeepSpeed does not pass ``setup_module``."""
        self._fuse(module)
        return super().setup_module_and_optimizers(module, *args, **kwargs)  # type: ignore[misc]

    def on_train_start(self) -> None:
        super().on_train_start()
        self._fuse_all_metrics()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        if self._logs is not None:
            self._logs.end_training_step()
        return output

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._start_loop()

    def on_test_start(self) -> None:
        super().on_test_start()
        self._start_loop()

    def on_predict_start(self) -> None:
        super().on_predict_start()
        self._start_loop()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        add_advice(exception)
        add_logging_advice(exception)
        if self._evaluation is not None:
            self._evaluation.explain_failure()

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
        if self.in_stand_in_step:
            warn_of_sent_stand_in("self.all_gather", self._warn)
        return gather_and_stack(comm, tensor, sync_grads)

    def reduce(self, tensor: Any, group: Any | None = None, reduce_op: Any = "mean") -> Any:
        """As the strategy's own, with what ``self.log(sync_dist=True)`` needs to be exact."""
        if isinstance(reduce_op, str) and isinstance(tensor, Tensor):
            # It divides by the mean number of samples on a rank, which must not be rounded down.
            if reduce_op.lower() in ("mean", "avg") and tensor.dtype in (torch.int32, torch.int64):
                tensor = tensor.double()
            if group is None:
                group = self._data_parallel_group  # or a sum would count each replica
                if self._evaluation is not None:
                    self._evaluation.announce("strategy.reduce")
        return super().reduce(tensor, group, reduce_op)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Register nothing: the inherited method would claim the host's names a second time."""

    def _fuse(self, owner: Module) -> None:
        if self.fuse_metrics:
            fuse_for_trainer(owner)

    def _fuse_all_metrics(self) -> None:
        assert self.lightning_module is not None
        if self.fuse_metrics:
            find_metrics(self.lightning_module.trainer, fuse=True)

    def _start_loop(self) -> None:
        self._fuse_all_metrics()
        if self._evaluation is not None:
            self._evaluation.start_loop()

    def _warn(self, text: str, topic: str | None = None) -> None:
        """Once for each topic, or else text, over all runs of the Trainer."""
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            warnings.warn(f"{type(self).__name__} {text}.", stacklevel=1)

    def _uninstall(self) -> None:
        self._evaluation = self._logs = self._data_parallel_group = None
        self._installed.close()
