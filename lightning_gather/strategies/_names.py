"""The names by which a Trainer finds the strategy, after those of Lightning's own DDP."""

from typing import Any

_VARIANTS: dict[str, dict[str, Any]] = {
    "ddp_gather": {},
    "ddp_gather_find_unused_parameters_true": {"find_unused_parameters": True},
    "ddp_gather_notebook": {"start_method": "fork"},
}


def register_names(registry: Any, strategy: type) -> None:
    description = "DDP with the results of one process"
    for name, options in _VARIANTS.items():
        registry.register(name, strategy, description=description, override=True, **options)
