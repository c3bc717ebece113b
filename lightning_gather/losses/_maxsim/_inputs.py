"""One rank's arguments, checked."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather._similarity import checked_mask
from lightning_gather._tree import read_keys


class Texts(NamedTuple):
    tokens: Tensor  # (n, t, d), still in the graph
    mask: Tensor  # (n, t), on the CPU or beside the tokens
    ids: Tensor | None
    has_strings: bool = False  # of which the ids are hashes

    def without_rows(self) -> "Texts":
        return Texts(self.tokens[:0], self.mask[:0], None)


def checked_texts(
    name: str, tokens: Any, mask_name: str, mask: Any, ids_name: str = "", ids: Any = None
) -> Texts:
    if not isinstance(tokens, Tensor):
        raise TypeError(f"{name} must be a Tensor, but got a {type(tokens).__name__}.")
    if not tokens.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, but got {tokens.dtype}.")
    if tokens.layout != torch.strided or tokens.is_nested:
        raise TypeError(f"{name} must be a dense, padded Tensor, with its mask as {mask_name}.")
    if tokens.shape == (0,):
        tokens = tokens[:, None, None]
    may_be_grouped = name == "negatives"
    if tokens.ndim not in (3, 3 + may_be_grouped) or (len(tokens) and not tokens.shape[-1]):
        shapes = "(rows, tokens, width)" + " or (rows, k, tokens, width)" * may_be_grouped
        raise ValueError(f"{name} must have shape {shapes}, but got {tuple(tokens.shape)}.")
    mask = checked_mask(mask_name, mask, tokens)
    if mask is None:
        mask = tokens.new_ones(tokens.shape[:-1], dtype=torch.bool)
    has_strings = False
    if ids is not None:
        ids, has_strings = read_keys(ids, ids_name, tokens.shape[:-2], tokens.device)
    tokens, mask = tokens.flatten(0, -3), mask.flatten(0, -2)
    if not tokens.shape[1]:  # a maximum needs a token, if only a masked one
        tokens, mask = F.pad(tokens, (0, 0, 0, 1)), F.pad(mask, (0, 1))
    return Texts(tokens, mask, ids, has_strings)


def check_together(texts: dict[str, Texts]) -> None:
    pairs = len(texts["queries"].tokens), len(texts["documents"].tokens)
    if pairs[0] != pairs[1]:
        raise ValueError(
            f"queries and documents must have equal rows, but got {pairs[0]} and {pairs[1]}."
        )
    formats = {
        name: f"width {each.tokens.shape[2]} on {each.tokens.device}"
        for name, each in texts.items()
        if len(each.tokens)
    }
    if len(set(formats.values())) > 1:
        held = ", ".join(f"{name} have {each}" for name, each in formats.items())
        raise ValueError(f"All tokens must have one width and one device, but {held}.")
