"""The mixin in front of Lightning's DDP."""

from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

from lightning_gather.strategies._mixin import GatherStrategyMixin


class GatherDDPStrategy(GatherStrategyMixin, DDPStrategy):  # type: ignore[misc]
    """``DDPStrategy`` with ``GatherStrategyMixin``. It takes the arguments of both.

    Importing it also registers the name ``"ddp_gather"``.

    Examples:
        >>> from lightning import Trainer
        >>> trainer = Trainer(accelerator="cpu", devices=2, strategy=GatherDDPStrategy())
    """


StrategyRegistry.register(
    "ddp_gather",
    GatherDDPStrategy,
    description="DDP with checked collectives and exact evaluation",
    override=True,
)
