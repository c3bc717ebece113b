"""What the writer needs of a file format."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, TypeAlias

from numpy.typing import NDArray

from lightning_gather._tree import Indices
from lightning_gather.callbacks._files._columns import Columns
from lightning_gather.callbacks._files._types import ColumnType, merge_types

Table: TypeAlias = Any  # a format's rows in memory; it has len() and slices


class Format(abc.ABC):
    """The format of one file, with the type that holds all of its rows so far."""

    counts_rows_first = False  # the header holds the number of rows

    def __init__(self) -> None:
        self.type: ColumnType | None = None  # a struct with a field for each column

    def widen(self, *types: ColumnType | None) -> None:
        """Make room for rows of these types, or raise if the file cannot hold them all."""
        if (merged := merge_types([self.type, *types])) != self.type and merged is not None:
            self._check(merged)
            self.type = merged

    @abc.abstractmethod
    def _check(self, row_type: ColumnType) -> None: ...

    @abc.abstractmethod
    def encode(self, columns: Columns) -> Table:
        """A table of the columns, for which the type is widened."""

    @abc.abstractmethod
    def concat(self, tables: Sequence[Table]) -> Table:
        """One table, in the type as it is now."""

    @abc.abstractmethod
    def take(self, tables: Sequence[Table], rows: Indices) -> Table:
        """These rows of ``concat(tables)``. None is named twice."""

    @abc.abstractmethod
    def weigh(self, table: Table) -> int:
        """About the memory that it takes, in bytes."""

    @abc.abstractmethod
    def dump(self, table: Table) -> NDArray[Any]:
        """The table as one array, for the way to a disk or a peer."""

    @abc.abstractmethod
    def load(self, dumped: NDArray[Any]) -> Table: ...

    @abc.abstractmethod
    def writing(
        self, file: IO[bytes], rows: int
    ) -> AbstractContextManager[Callable[[Table], None]]:
        """Gives a function that appends a table. It may seek if they add up to fewer ``rows``."""
