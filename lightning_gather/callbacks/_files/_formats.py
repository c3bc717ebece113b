"""What the writer needs of a file format."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, Protocol, TypeAlias

from numpy.typing import NDArray

from lightning_gather._tree import Indices

Table: TypeAlias = Any  # a format's rows in memory; it has len(), slices and nbytes


class Format(Protocol):
    def encode(self, columns: dict[str, Any]) -> Table:
        """A table of arrays, lists and ``Rows``, or an error if the file cannot hold them."""

    def widen(self, empty: Table | None, table: Table) -> Table:
        """A table with no rows whose types hold those of both, or an error if there is none."""

    def concat(self, tables: Sequence[Table]) -> Table: ...

    def take(self, table: Table, rows: Indices) -> Table: ...

    def dump(self, table: Table) -> NDArray[Any]:
        """The table as one array, for the way to a disk or a peer."""

    def load(self, dumped: NDArray[Any]) -> Table: ...

    def writing(
        self, file: IO[bytes], empty: Table
    ) -> AbstractContextManager[Callable[[Table], None]]:
        """Gives a function that appends a table, in the types of ``empty``."""
