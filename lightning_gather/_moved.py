"""Lets released pickles find the classes that have moved since."""

import sys
import types


def keep_importable(old_module: str, **names: object) -> None:
    """Offer ``names`` under the dotted path of a module that is gone.

    Call this in the ``__init__`` of that module's package, which pickle imports first.
    """
    vars(sys.modules.setdefault(old_module, types.ModuleType(old_module))).update(names)
