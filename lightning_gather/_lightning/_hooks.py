"""Tells the user's hooks from Lightning's own."""

import inspect
from typing import Any

# Their hooks decide alike on all ranks, and log nothing at an epoch's end.
_KNOWN_PACKAGES = "lightning", "pytorch_lightning", "lightning_gather"


def runs_user_code(trainer: Any, *hooks: str) -> bool:
    """Whether the module, the datamodule or a callback has such a hook of another package."""
    for owner in trainer.lightning_module, getattr(trainer, "datamodule", None), *trainer.callbacks:
        for method in filter(None, (getattr(owner, name, None) for name in hooks)):
            package = getattr(inspect.unwrap(method), "__module__", None) or ""
            if package.partition(".")[0] not in _KNOWN_PACKAGES:
                return True
    return False
