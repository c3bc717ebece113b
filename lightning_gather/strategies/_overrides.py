"""Changes one object's method for a while, where Lightning offers no hook."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow ``owner.name`` on the instance, and leave no trace that would upset a pickle."""
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(earlier)
