"""The global batch as one rank sees it: the queries of all ranks, and its own documents."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_gather._comm import CommContext, short_name
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._precision import accumulation_dtype, full_precision
from lightning_gather._similarity import operand_dtype
from lightning_gather.losses._engine._graph import needs_gradient
from lightning_gather.losses._engine._numbers import (
    LateCheck,
    check_replicas,
    check_scales,
    largest_scale,
)
from lightning_gather.losses._inputs import check_number
from lightning_gather.losses._maxsim._documents import Documents
from lightning_gather.losses._maxsim._inputs import Texts
from lightning_gather.losses._maxsim._queries import OwnQueries

_ID_NAMES = {"documents": "ids", "negatives": "negative_ids"}
_ID_KINDS = "None", "integers", "strings"


class LocalTexts:
    """This rank's inputs, made ready, and in ``sent`` what its peers get of them."""

    def __init__(self, texts: dict[str, Texts], scale: Any, normalize: bool) -> None:
        check_number("logit_scale", scale)
        held = {name: each for name, each in texts.items() if len(each.tokens)}
        needs = {name: needs_gradient(each.tokens) for name, each in texts.items()}
        is_on_host = not isinstance(scale, Tensor) or scale.is_cpu
        scale_value = torch.as_tensor(scale, dtype=torch.float64).detach() if is_on_host else None
        self.meta = {
            "logit_scale": math.nan if scale_value is None else float(scale_value),
            "trains": any(needs.values()) or needs_gradient(scale),
            "trains_queries": needs["queries"],
        }
        dtype = accumulation_dtype(*(each.tokens.dtype for each in held.values()))
        most = largest_scale(dtype, normalize) if held else math.inf
        check_scales({"logit_scale": [self.meta["logit_scale"]]}, most)
        for name, ids_name in _ID_NAMES.items():
            self.meta[name] = len(held[name].tokens) if name in held else 0
            has_ids = name in held and held[name].ids is not None
            self.meta[ids_name] = 1 + held[name].has_strings if has_ids else 0
        self.queries: OwnQueries | None = None
        self.documents: dict[str, Documents] = {}
        self.product_dtype: torch.dtype | None = None
        self.sent: dict[str, Any] = dict.fromkeys(
            ["documents", "queries", "lengths", "ids", "scale"]
        )
        self.sent["meta"] = torch.tensor([[*self.meta.values()]], dtype=torch.float64, device="cpu")
        if held:
            self._prepare(held, needs, scale, normalize)

    def _prepare(
        self, held: dict[str, Texts], needs: dict[str, bool], scale: Any, normalize: bool
    ) -> None:
        given = [each.tokens for each in held.values()]
        first, self.product_dtype = given[0], operand_dtype(given, normalize)
        dtype = accumulation_dtype(self.product_dtype)
        if normalize and self.product_dtype == torch.bfloat16:  # unit tokens need no range
            self.product_dtype = operand_dtype([first.new_empty(0, dtype=torch.float16)], True)
        # One token, so that the gather compares the formats of ranks that have only negatives too.
        self.sent["documents"] = first.new_zeros(1, first.shape[2], dtype=dtype)
        if isinstance(scale, Tensor) and not scale.is_cpu:
            self.sent["scale"] = scale.detach().to(first.device, dtype).reshape(1, 1)
        else:
            value = self.meta["logit_scale"]
            value = math.inf if value > torch.finfo(dtype).max else value
            self.sent["scale"] = first.new_full((1, 1), value, dtype=dtype)
        with full_precision(first.device.type):
            for name in filter(held.__contains__, _ID_NAMES):
                self.documents[name] = Documents(held[name], dtype, normalize, needs[name])
            if "queries" in held:
                self.queries = OwnQueries(held["queries"], dtype, normalize)
                self.sent |= {"queries": self.queries.tokens, "lengths": self.queries.lengths}
                self.sent["ids"] = held["documents"].ids


class GlobalTexts:
    """Making one is the loss's one checked collective, so every rank must do it."""

    def __init__(self, comm: CommContext, call: str, local: LocalTexts, normalize: bool) -> None:
        self.comm, self.local, self._name = comm, local, short_name(call)
        gathered = comm.all_gather(call, local.sent) if comm.size > 1 else local.sent
        self.meta = dict(zip(local.meta, gathered["meta"].T.tolist(), strict=True))
        self.counts = list(map(int, self.meta["documents"]))  # each rank's pairs
        self.first = sum(self.counts[: comm.rank])
        self.tokens: Tensor = gathered["queries"]  # these three are None if there is no pair
        self.lengths: Tensor = gathered["lengths"]
        self.ids: Tensor | None = gathered["ids"]
        self._check_ids()
        by_rank = zip(self.counts, self.meta["negatives"], strict=True)
        self.candidates = [pairs + int(negatives) for pairs, negatives in by_rank]
        check_replicas(self._name, comm.ranks, {"logit_scale": self.meta["logit_scale"]})
        self.late_check: LateCheck | None = None
        self.scales: Tensor = gathered["scale"]  # of the ranks that have candidates
        if any(self.counts) and not self.scales.is_cpu:
            holders = [rank for rank, count in enumerate(self.candidates) if count]
            if any(math.isnan(self.meta["logit_scale"][rank]) for rank in holders):
                ranks = [comm.ranks[rank] for rank in holders]
                most = largest_scale(self.scales.dtype, normalize)
                self.late_check = LateCheck(self._name, ranks, ["logit_scale"], self.scales, most)

    def _check_ids(self) -> None:
        kinds = {}
        for name, ids in _ID_NAMES.items():
            by_rank = zip(self.comm.ranks, self.meta[ids], self.meta[name], strict=True)
            held = {rank: _ID_KINDS[int(kind)] for rank, kind, count in by_rank if count}
            if len(set(held.values())) > 1:
                raise GatherMismatchError(f"{self._name}: {ids} is {contrast(held.items())}.")
            kinds[ids] = next(iter(held.values()), "None")
        if any(self.counts) and kinds["negative_ids"] not in ("None", kinds["ids"]):
            raise ValueError(
                f"{self._name}: negative_ids needs ids of its own kind, {kinds['negative_ids']}, "
                f"but ids is {kinds['ids']}."
            )
