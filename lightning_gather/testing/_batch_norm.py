"""``SyncBatchNorm`` for CPU ranks, where torch's own does not run."""

from typing import Any

from torch import Tensor, nn

from lightning_gather._comm import get_context


class _CPUSyncBatchNorm(nn.BatchNorm1d):
    def forward(self, input: Tensor) -> Tensor:
        channels_last = input.movedim(1, -1)
        rows = channels_last.flatten(0, -2)
        if self.training:
            # Not the public gather, as torch's own layer knows nothing of stand-in steps.
            comm, call = get_context(), "SyncBatchNorm"
            counts = comm.handshake(call, len(rows))
            everyones = comm.all_gather(call, rows, differentiable=True)
            rows = super().forward(everyones).split(counts)[comm.rank]
        else:
            rows = super().forward(rows)
        return rows.reshape(channels_last.shape).movedim(-1, 1).contiguous()


class _AnyBatchNorm(nn.BatchNorm1d):
    """In place of ``SyncBatchNorm`` under a strategy that joins the layers itself."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def emulate_sync_batch_norm(module: nn.Module, convert_all: bool, strategy: Any) -> None:
    """In place. ``convert_all`` stands for the Trainer's ``sync_batchnorm=True``."""
    if convert_all and getattr(strategy, "exact_train", False):
        strategy.sync_batchnorm = True
    elif convert_all:
        nn.SyncBatchNorm.convert_sync_batchnorm(module)
    for layer in module.modules():
        if isinstance(layer, nn.SyncBatchNorm):
            layer.__class__ = _AnyBatchNorm if _joins_layers(strategy) else _CPUSyncBatchNorm  # type: ignore[assignment]


def local_batch_norms(module: nn.Module, strategy: Any) -> list[str]:
    """The names of the layers that normalise with the statistics of this rank's batch."""
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    return [
        name
        for name, layer in (() if _joins_layers(strategy) else module.named_modules())
        if isinstance(layer, kinds) and layer.training and type(layer) is not _CPUSyncBatchNorm
    ]


def _joins_layers(strategy: Any) -> bool:
    return getattr(strategy, "exact_train", False) and strategy.sync_batchnorm
