"""The type of a column: one that holds every value seen so far exactly, or else an error.

Numpy and Arrow would choose a type for each batch, and round or retype values to join two.
"""

import ast
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_EXACT_IN_FLOAT64 = 2**53
_NUMBER_KINDS = set("iufc")
_NO_NUMBERS = str, bytes, bool, np.bool_, list, dict, np.ndarray


class ColumnType(NamedTuple):
    """What a column's values are. Merging is associative, so batches and ranks have no say."""

    # "str", "bytes", "list", "struct", the code of a dtype, or "nan" for floats that are all NaN.
    # None at all if every value is missing.
    kinds: tuple[str, ...] = ()
    low: int = 0  # the least integer
    high: int = 0  # the largest integer, or the length of the longest text
    width: int = 0  # of lists that all have one; 0 if it varies or a list is missing
    fields: Mapping[str, "ColumnType"] = {}  # of a struct; a list's items are the field ""

    @staticmethod
    def list_of(items: "ColumnType", width: int = 0) -> "ColumnType":
        return ColumnType(("list",), width=width, fields={"": items})

    @staticmethod
    def from_json(value: Any) -> "ColumnType":
        kinds, low, high, width, fields = value
        fields = {name: ColumnType.from_json(field) for name, field in fields.items()}
        return ColumnType(tuple(kinds), low, high, width, fields)

    def merge(self, other: "ColumnType") -> "ColumnType":
        if self == other:
            return self
        # A missing list has no items, but a struct that lacks a field has missing values there.
        fields = {
            name: self.fields.get(name, _MISSING).merge(other.fields.get(name, _MISSING))
            if name or (name in self.fields and name in other.fields)
            else self.fields.get(name) or other.fields[name]
            for name in {**self.fields, **other.fields}
        }
        return ColumnType(
            tuple(sorted({*self.kinds, *other.kinds})),
            min(self.low, other.low),
            max(self.high, other.high),
            self.width if self.width == other.width else 0,
            fields,
        )

    @property
    def kind(self) -> str | None:
        """The one kind that holds all values, or None. Beside other things, NaN means missing."""
        kinds = [kind for kind in self.kinds if kind != "nan"]
        families = {_family(kind) for kind in kinds}
        if families <= _NUMBER_KINDS:
            return self._widest(kinds + ["<f8"] * ("nan" in self.kinds)) if self.kinds else None
        if len(kinds) == 1:
            return kinds[0]
        raise TypeError(f"it holds {' and '.join(map(name_of, kinds))} values")

    def _widest(self, kinds: list[str]) -> str:
        dtypes = list(map(np.dtype, kinds))
        widest = np.result_type(*dtypes)
        if widest.kind in "iu":
            return widest.str
        if any(dtype.kind in "fc" for dtype in dtypes):
            if (largest := max(self.low, self.high, key=abs)) and abs(largest) > _EXACT_IN_FLOAT64:
                raise TypeError(f"it holds floats beside {largest}, which a float would round")
            return widest.str
        return _integer_kind(self.low, self.high)  # signed ones beside uint64


_MISSING = ColumnType()


def merge_types(types: Iterable[ColumnType | None]) -> ColumnType | None:
    known = [each for each in types if each is not None]
    return functools.reduce(ColumnType.merge, known) if known else None


def dtype_of(kind: str) -> np.dtype[Any]:
    is_structured = kind.startswith("[")
    return np.lib.format.descr_to_dtype(ast.literal_eval(kind)) if is_structured else np.dtype(kind)


def name_of(kind: str) -> str:
    return kind if kind.isalpha() else str(dtype_of(kind))


def find_missing(values: list[Any]) -> tuple[list[Any], set[type]]:
    """The values and their types, with None for each NaN among things that are no numbers."""
    types = set(map(type, values))
    floats = tuple(each for each in types if issubclass(each, float | np.floating))
    if floats and not types.isdisjoint(_NO_NUMBERS):
        values = [None if isinstance(each, floats) and each != each else each for each in values]
        types = set(map(type, values))
    return values, types


def read_array(array: Array) -> tuple[Array, ColumnType]:
    """A flat array that holds no objects, and its type. Text comes back as objects."""
    dtype = array.dtype
    if dtype.kind in "SU":
        length = dtype.itemsize // (4 if dtype.kind == "U" else 1)
        text = ColumnType(("str" if dtype.kind == "U" else "bytes",), high=length)
        return array.astype(object), text
    if dtype.names is not None:
        return array, ColumnType((repr(np.lib.format.dtype_to_descr(dtype)),))
    if not dtype.isnative:
        array = array.astype(dtype := dtype.newbyteorder("="))
    if dtype.kind in "iu" and len(array):
        return array, ColumnType((dtype.str,), min(int(array.min()), 0), max(int(array.max()), 0))
    if dtype == np.float64 and len(array) and np.isnan(array[0]) and np.isnan(array).all():
        return array, ColumnType(("nan",))
    return array, ColumnType((dtype.str,))


def read_values(values: list[Any], types: set[type]) -> tuple[Array, ColumnType]:
    """The same for a list of single values, none of them missing, which have these ``types``."""
    if len(types) > 1:
        groups = (([value for value in values if type(value) is each], {each}) for each in types)
        merged = functools.reduce(ColumnType.merge, (read_values(*each)[1] for each in groups))
        return np.array(values, merged.kind), merged
    if not values:
        return np.empty(0), _MISSING
    (kind,) = types
    if kind in (str, bytes):
        text = ColumnType((kind.__name__,), high=max(map(len, values)))
        return np.fromiter(values, object, len(values)), text
    if kind in (list, dict, np.ndarray):
        return np.empty(0), ColumnType(("struct" if kind is dict else "list",))
    dtype = _integer_kind(min(values), max(values)) if kind is int else None
    return read_array(np.array(values, dtype))


def _family(kind: str) -> str:
    return kind if kind.isalpha() else dtype_of(kind).kind


def _integer_kind(low: int, high: int) -> str:
    if low >= -(2**63) and high < 2**63:
        return "<i8"
    if low >= 0 and high < 2**64:
        return "<u8"
    raise TypeError(f"its integers range from {low} to {high}, which no type of 64 bits holds")
