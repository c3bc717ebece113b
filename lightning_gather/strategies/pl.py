"""The strategy for a Trainer of the package ``pytorch_lightning``."""

from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry

from lightning_gather.strategies._mixin import GatherStrategyMixin
from lightning_gather.strategies._names import register_names

__all__ = ["GatherDDPStrategy"]


class GatherDDPStrategy(GatherStrategyMixin, DDPStrategy):  # type: ignore[misc]
    """As ``lightning_gather.strategies.GatherDDPStrategy``. Importing it registers the names."""


register_names(StrategyRegistry, GatherDDPStrategy)
