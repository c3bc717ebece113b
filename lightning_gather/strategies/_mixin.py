"""The mixin that gives any parallel strategy routed gathers and exact evaluation."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_gather.collectives._routing import find_route, install_route
from lightning_gather.strategies._internals import group_timeout, intercept_evaluation_loaders
from lightning_gather.strategies._sharding import shard_exactly

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Host
else:
    _Host = object


class GatherStrategyMixin(_Host):
    """Put this in front of a parallel strategy: ``class Mine(GatherStrategyMixin, DDPStrategy)``.

    While the Trainer runs, this package's collectives go among the data-parallel ranks: CUDA
    tensors through the strategy's NCCL group, and headers and CPU data through a gloo group beside
    it. The mixin destroys only that gloo group.

    Args:
        exact_eval: Shard validation, test and prediction with no repeated sample and the same
            number of steps on every rank. Training keeps Lightning's sampler.
        args, kwargs: For the strategy behind the mixin.
    """

    def __init__(self, *args: Any, exact_eval: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.exact_eval = exact_eval
        self._undo: list[Callable[[], None]] = []
        self._warned: set[str] = set()

    def setup_environment(self) -> None:
        super().setup_environment()
        self._undo_setup()
        group = peer_sets = None
        if (mesh := getattr(self, "device_mesh", None)) is not None:
            # Tensor-parallel ranks hold the same samples, so they must not gather from each other.
            group = mesh["data_parallel"].get_group()
            along = mesh.mesh.movedim(mesh.mesh_dim_names.index("data_parallel"), -1)
            peer_sets = along.reshape(-1, along.shape[-1]).tolist()
        self._undo.append(install_route(group, self.root_device, group_timeout(self), peer_sets))

    def setup(self, trainer: Trainer) -> None:
        ranks = find_route().size
        if self.exact_eval and ranks > 1:
            self._undo.append(intercept_evaluation_loaders(trainer, ranks, self._shard_exactly))
        super().setup(trainer)

    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            self._undo_setup()

    def reduce(self, tensor: Any, group: Any | None = None, reduce_op: Any = "mean") -> Any:
        """As the strategy's own, except that the mean of integers is not rounded down.

        ``self.log(sync_dist=True)`` divides by the mean number of samples on a rank.
        """
        is_mean = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
        if is_mean and isinstance(tensor, Tensor) and tensor.dtype in (torch.int32, torch.int64):
            tensor = tensor.double()
        return super().reduce(tensor, group, reduce_op)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Register nothing: the inherited method would claim the host's names a second time."""

    def _shard_exactly(self, loader: Any, stage: str) -> Any:
        loader, obstacle = shard_exactly(loader)
        if obstacle is not None:
            message = f"{type(self).__name__} cannot make a {stage} loader exact: {obstacle}."
            if message not in self._warned:
                self._warned.add(message)
                rank_zero_warn(message)
        return loader

    def _undo_setup(self) -> None:
        while self._undo:
            self._undo.pop()()
