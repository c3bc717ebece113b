"""The error for ranks that disagree, and the words that say who holds what."""

from collections.abc import Iterable, Sequence

_MOST_LISTED = 6


class GatherMismatchError(RuntimeError):
    """The ranks disagree on a call or on its data.

    Every rank raises it with the same message, and the process group works afterwards.
    """

    calls: tuple[str, ...] = ()  # by rank, if the fault is that the ranks were in different calls


class _PeerValueError(GatherMismatchError, ValueError):
    """Some ranks passed a bad value."""


class _PeerTypeError(GatherMismatchError, TypeError):
    """Some ranks passed a bad type."""


class _PeerOSError(GatherMismatchError, OSError):
    """Some ranks failed at a file."""


class _PeerImportError(GatherMismatchError, ImportError):
    """Some ranks lack a package."""


# An `except ValueError` that works on one process also works when only some ranks fail.
PEER_ERRORS: dict[str, type[GatherMismatchError]] = {
    "ValueError": _PeerValueError,
    "TypeError": _PeerTypeError,
    "OSError": _PeerOSError,
    "ImportError": _PeerImportError,
}


def describe_failure(failure: Exception) -> tuple[str, str]:
    """The kind under which peers raise a failure, and what they say of it."""
    names = [cls.__name__ for cls in type(failure).__mro__]
    kind = next((name for name in names if name in PEER_ERRORS), names[0])
    return kind, str(failure) if names[0] in PEER_ERRORS else f"{names[0]}: {failure}"


def name_sources(numbers: Sequence[int], noun: str = "rank") -> str:
    """Name ranks (or steps, or updates) in short.

    >>> name_sources([0, 1, 2, 5])
    'ranks 0-2, 5'
    """
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    spans = [f"{first}-{last}" if first < last else str(first) for first, last in runs]
    return f"{noun}{'s' if len(numbers) > 1 else ''} {', '.join(shorten(spans))}"


def contrast(held: Iterable[tuple[int, object]], noun: str = "rank") -> str:
    """Say which source holds which value.

    >>> contrast([(0, "int32"), (1, "int32"), (2, "int64")])
    'int32 on ranks 0-1 but int64 on rank 2'
    """
    holders: dict[str, list[int]] = {}
    for number, value in held:
        holders.setdefault(str(value), []).append(number)
    first, *others = shorten(
        [f"{value} on {name_sources(numbers, noun)}" for value, numbers in holders.items()]
    )
    return f"{first} but {' and '.join(others)}" if others else first


def shorten(phrases: list[str]) -> list[str]:
    """Keep a message readable when a thousand ranks or keys differ."""
    if len(phrases) <= _MOST_LISTED + 1:
        return phrases
    return [*phrases[:_MOST_LISTED], f"{len(phrases) - _MOST_LISTED} more"]
