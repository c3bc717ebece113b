"""Turns the collected rows of all ranks into one file, in bounded memory."""

from lightning_gather.callbacks._files._atomic import commit_all
from lightning_gather.callbacks._files._destination import Destination, local_path
from lightning_gather.callbacks._files._final_write import write_file
from lightning_gather.callbacks._files._formats import Format
from lightning_gather.callbacks._files._records import (
    append_record,
    naming_the_folder,
    read_records,
)
from lightning_gather.callbacks._files._spool import Spool
from lightning_gather.callbacks._files._worker import Worker

__all__ = [
    "Destination",
    "Format",
    "Spool",
    "Worker",
    "append_record",
    "commit_all",
    "local_path",
    "naming_the_folder",
    "read_records",
    "write_file",
]
