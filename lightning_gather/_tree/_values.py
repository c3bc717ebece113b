"""Plain Python values as JSON, with tags for those that JSON lacks."""

import base64
import json
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_gather._tree._nodes import PLAIN_TYPES

_JSON_TYPES = frozenset({str, int, float, bool, type(None)})


def encode_values(values: Sequence[Any], *, allow_pickle: bool = False) -> str:
    """Raise ``TypeError`` for a value that would need a pickle that is not allowed."""
    if not _JSON_TYPES.issuperset(map(type, values)):
        values = [_tag(value, allow_pickle) for value in values]
    return json.dumps(values)


def decode_values(text: str | bytes, *, allow_pickle: bool = False) -> list[Any]:
    return json.loads(text, object_hook=lambda tagged: _untag(tagged, allow_pickle))


def _tag(value: Any, allow_pickle: bool) -> Any:
    if isinstance(value, np.number | np.bool_):
        return {"numpy": [value.dtype.str, _to_text(value.tobytes())]}
    if isinstance(value, bytes):
        return {"bytes": _to_text(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, PLAIN_TYPES):
        return value
    if type(value) is tuple:
        return {"tuple": [_tag(item, allow_pickle) for item in value]}
    if not allow_pickle:
        raise TypeError(f"a {type(value).__name__} cannot be sent without pickle")
    return {"pickle": _to_text(pickle.dumps(value))}


def _untag(tagged: dict[str, Any], allow_pickle: bool) -> Any:
    ((tag, content),) = tagged.items()
    if tag == "numpy":
        return np.frombuffer(base64.b64decode(content[1]), content[0])[0]
    if tag == "bytes":
        return base64.b64decode(content)
    if tag == "complex":
        return complex(*content)
    if tag == "tuple":
        return tuple(content)
    if tag == "pickle" and allow_pickle:
        return pickle.loads(base64.b64decode(content))
    raise RuntimeError(f"A peer sent a value tagged {tag!r}, which this call does not accept.")


def _to_text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()
