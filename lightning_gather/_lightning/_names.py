"""Checks the private names that this package relies on, and patches methods that have no hook.

Without the check, a rename in Lightning would switch exactness off and give no sign.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_TESTED = "Lightning 2.4 to 2.6 and torchmetrics 1.6 to 1.9"
_paths: dict[str, set[str]] = {}  # with the features that need each
_Around = Callable[[], contextlib.AbstractContextManager[Any]]


def uses(features: str, *paths: str) -> None:
    """Declare, at the top of a file, the dotted paths from a Trainer that ``features`` rely on."""
    for path in paths:
        _paths.setdefault(path, set()).update(features.split())


def check_names(trainer: object, feature: str) -> None:
    """Raise unless ``trainer`` has every path that ``feature`` needs. Call this at setup."""
    for path in sorted(path for path, features in _paths.items() if feature in features):
        owner = trainer
        *parents, last = path.split(".")
        for name in parents:
            require(owner, name, needed_by=feature)
            owner = getattr(owner, name)
        require(owner, last, needed_by=feature)


def require(owner: object, *names: str, needed_by: str | None = None) -> None:
    """The same check, for an object that does not exist yet at setup. It runs no property."""
    for name in names:
        if not (hasattr(type(owner), name) or hasattr(owner, name)):
            raise RuntimeError(
                f"lightning_gather needs {type(owner).__name__}.{name}"
                f"{f' for {needed_by}' if needed_by else ''}, which the installed release does not "
                f"have. It is tested with {_TESTED}: install one of those, or a newer "
                "lightning_gather."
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
        own.pop(name, None)
        own.update(earlier)


def preceded(
    owner: object, name: str, before: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """A context in which ``before`` runs ahead of each call of the method ``owner.name``."""

    def call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before()
        return method(*args, **kwargs)

    return wrapped(owner, name, call)


def enclosed(owner: object, name: str, around: _Around) -> contextlib.AbstractContextManager[None]:
    """A context in which each call of the method ``owner.name`` runs within ``around()``."""

    def call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with around():
            return method(*args, **kwargs)

    return wrapped(owner, name, call)


def wrapped(
    owner: object, name: str, call: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """A context in which ``call(method, *args)`` stands for the method ``owner.name``."""
    require(owner, name)
    return overridden(owner, name, Wrapper(owner, name, call))


class Wrapper:
    """A copy or a pickle of the method's owner gets the plain method."""

    def __init__(self, owner: object, name: str, call: Callable[..., Any]) -> None:
        self._place, self._call = (owner, name), call
        self.__wrapped__ = getattr(owner, name)  # for its signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._place
