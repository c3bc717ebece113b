"""Nested data: how to walk it, describe it, and join it along its rows. It knows of no ranks.

``pack``, ``make_plan``, ``Assembly`` and the functions on bytes are the steps of a join, which
``_comm`` takes one by one in order to send the data in between.
"""

from lightning_gather._tree._assembly import Assembly, assemble_flat, split_by_part
from lightning_gather._tree._bytes import (
    ALIGNMENT,
    as_bytes,
    as_one,
    count_bytes,
    fuse,
    in_chunks,
    is_flat,
    read_bytes,
    unfuse,
    wrap_bytes,
)
from lightning_gather._tree._concat import are_alike, can_concatenate, holds_tensors, tree_concat
from lightning_gather._tree._ids import Ids, copy_ids, first_of_each_id, read_ids, read_keys
from lightning_gather._tree._leaves import (
    Leaf,
    array_bytes,
    array_dtype,
    block_bytes,
    check_dense,
    decode_text,
    describe_single,
    is_dense,
    is_plain_array,
)
from lightning_gather._tree._nodes import (
    PLAIN_TYPES,
    Branch,
    Rows,
    child_paths,
    flatten_node,
    map_columns,
    map_tensors,
    tree_map,
    unflatten_node,
)
from lightning_gather._tree._plan import JoinOptions, Naming, Output, Plan, build_tree, make_plan
from lightning_gather._tree._row_numbers import check_row_numbers, read_row_numbers
from lightning_gather._tree._rows import Indices, num_rows, take_rows
from lightning_gather._tree._schema import Schema, check_count, decode_schema, encode_schema, pack
from lightning_gather._tree._values import decode_values, encode_values

__all__ = [
    "ALIGNMENT",
    "PLAIN_TYPES",
    "Assembly",
    "Branch",
    "Ids",
    "Indices",
    "JoinOptions",
    "Leaf",
    "Naming",
    "Output",
    "Plan",
    "Rows",
    "Schema",
    "are_alike",
    "array_bytes",
    "array_dtype",
    "as_bytes",
    "as_one",
    "assemble_flat",
    "block_bytes",
    "build_tree",
    "can_concatenate",
    "check_count",
    "check_dense",
    "check_row_numbers",
    "child_paths",
    "copy_ids",
    "count_bytes",
    "decode_schema",
    "decode_text",
    "decode_values",
    "describe_single",
    "encode_schema",
    "encode_values",
    "first_of_each_id",
    "flatten_node",
    "fuse",
    "holds_tensors",
    "in_chunks",
    "is_dense",
    "is_flat",
    "is_plain_array",
    "make_plan",
    "map_columns",
    "map_tensors",
    "num_rows",
    "pack",
    "read_bytes",
    "read_ids",
    "read_keys",
    "read_row_numbers",
    "split_by_part",
    "take_rows",
    "tree_concat",
    "tree_map",
    "unflatten_node",
    "unfuse",
    "wrap_bytes",
]
