"""The mixin in front of Lightning's DDP."""

from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

from lightning_gather.strategies._mixin import GatherStrategyMixin
from lightning_gather.strategies._names import register_names


class GatherDDPStrategy(GatherStrategyMixin, DDPStrategy):  # type: ignore[misc]
    """``DDPStrategy`` with ``GatherStrategyMixin``. It takes the arguments of both.

    Importing it also registers the names ``"ddp_gather"``, ``"ddp_gather_notebook"`` and
    ``"ddp_gather_find_unused_parameters_true"``.

    Examples:
        >>> from lightning import Trainer
        >>> trainer = Trainer(accelerator="cpu", devices=2, strategy=GatherDDPStrategy())
    """


register_names(StrategyRegistry, GatherDDPStrategy)
