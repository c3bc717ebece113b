"""Checks the private names that this package relies on, and patches methods that have no hook.

Without the check, a rename in Lightning would switch exactness off and give no sign.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_TESTED = "Lightning 2.4 to 2.6 and torchmetrics 1.6 to 1.9"
_paths: set[str] = set()
_Around = Callable[[], contextlib.AbstractContextManager[Any]]


def uses(*paths: str) -> None:
    """Declare, at the top of a file, the dotted paths from a Trainer that the file relies on."""
    _paths.update(paths)


def check_names(trainer: object) -> None:
    """Raise unless ``trainer`` has every declared path. Call this at setup."""
    for path in sorted(_paths):
        owner = trainer
        *parents, last = path.split(".")
        for name in parents:
            require(owner, name)
            owner = getattr(owner, name)
        require(owner, last)


def require(owner: object, *names: str) -> None:
    """The same check, for an object that does not exist yet at setup. It runs no property."""
    for name in names:
        if not (hasattr(type(owner), name) or hasattr(owner, name)):
            raise RuntimeError(
                f"lightning_gather needs {type(owner).__name__}.{name}, which the installed "
                f"release does not have. It is tested with {_TESTED}: install one of those, or a "
                "newer lightning_gather."
            )


@contextlib.contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow ``owner.name`` on the instance, and leave no trace that would upset a pickle."""
    require(owner, name)
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(earlier)


def preceded(
    owner: object, name: str, before: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """A context in which ``before`` runs ahead of each call of the method ``owner.name``."""

    def around() -> contextlib.AbstractContextManager[None]:
        before()
        return contextlib.nullcontext()

    return enclosed(owner, name, around)


def enclosed(owner: object, name: str, around: _Around) -> contextlib.AbstractContextManager[None]:
    """A context in which each call of the method ``owner.name`` runs within ``around()``."""
    require(owner, name)
    return overridden(owner, name, _Enclosed(owner, name, around))


class _Enclosed:
    """A copy or a pickle of the method's owner gets the plain method."""

    def __init__(self, owner: object, name: str, around: _Around) -> None:
        self._place, self._around = (owner, name), around
        self.__wrapped__ = getattr(owner, name)  # for its signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._around():
            return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._place
