"""Arguments for each loss, and ways to run them: densely, in one process, and split over ranks."""

import contextlib
import random
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gather import losses
from lightning_gather._similarity import _products, _torch_kernels
from lightning_gather._similarity._interface import Tiling
from lightning_gather.losses._engine import _global_batch
from tests.checks import algorithms_of, own_rows
from tests.losses import dense

VECTORS = {
    "clip_loss": ("a", "b"),
    "siglip_loss": ("a", "b"),
    "info_nce_loss": ("queries", "documents"),
    "nt_xent_loss": ("view1", "view2"),
    "supcon_loss": ("features",),
}
LOSSES = list(VECTORS)
NUMBERS = "logit_scale", "logit_bias"
LOG_Q = {"documents": "log_q", "negatives": "negative_log_q", "shared_negatives": "shared_log_q"}
SMALL_TILES = Tiling(side=3, kept_bytes=200)  # some tiles are kept, some computed again


class Case(NamedTuple):
    loss: str
    arguments: dict  # of the whole batch
    split: tuple = ()
    negative_split: tuple = ()
    frozen: tuple = ()
    backend: str = "gloo"

    def to(self, dtype):
        def convert(name, value):
            if name == "guide":
                return tuple(each.to(dtype) for each in value)
            return value.to(dtype) if _is_float(value) and name not in NUMBERS else value

        return self._replace(arguments={k: convert(k, v) for k, v in self.arguments.items()})


def arguments_for(loss, rows, width=5, scale=14.0, noise=1.0, negatives=0, **options):
    """Matching rows are near each other, as in a model that is half trained."""
    labels = torch.randint(max(1, rows // 2), (rows,))
    centres = torch.randn(rows, width, dtype=torch.float64)
    if loss == "supcon_loss":
        centres, options["labels"] = centres[labels], labels
    if loss == "siglip_loss":
        options["logit_bias"] = -0.7 * scale
    if loss == "info_nce_loss" and negatives:
        options["negatives"] = torch.randn(negatives, width, dtype=torch.float64)
    vectors = {name: centres + 0.7 * noise * torch.randn_like(centres) for name in VECTORS[loss]}
    return vectors | {"logit_scale": scale} | options


def random_case(loss, seed, scales, most_rows=9, widths=(2, 7)):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    split = draw.sample([draw.randint(1, most_rows), *map(draw.randrange, (most_rows, 3))], 3)
    negative_split = [draw.choice([0, 0, 1, most_rows]) for _ in split]
    rows, negatives = sum(split), sum(negative_split)
    options = {"normalize": draw.random() < 0.7}
    if loss in ("clip_loss", "info_nce_loss"):
        options["label_smoothing"] = draw.choice([0.0, 0.0, 0.1, 1.0])
    if loss in ("clip_loss", "siglip_loss", "info_nce_loss") and draw.random() < 0.5:
        ids = torch.randint(-2, draw.randint(-1, 6), (rows + negatives,)) * 2**60 + 1
        options["ids"] = ids[:rows]
        if loss == "info_nce_loss" and negatives and draw.random() < 0.7:
            options["negative_ids"] = ids[rows:]
    width, scale, noise = draw.choice(widths), draw.choice(scales), draw.choice([0.1, 5])
    arguments = arguments_for(loss, rows, width, scale, noise, negatives, **options)
    if loss in ("clip_loss", "info_nce_loss") and seed % 3 == 1:
        weights = torch.randn(rows, dtype=torch.float64).relu()
        arguments["weights"] = weights * draw.choice([1e-3, 1, 1e4])
    return Case(loss, arguments, split, negative_split, backend=draw.choice(["gloo", "nccl"]))


def random_recipe(seed, scales, most_rows=9, widths=(2, 7)):
    """InfoNCE with any of its options, on a split that often has an empty rank."""
    case = random_case("info_nce_loss", seed, scales, most_rows, widths)
    draw, arguments, (rows, width) = (
        random.Random(-seed),
        case.arguments,
        case.arguments["queries"].shape,
    )

    def vectors(*shape):
        return torch.randn(shape, dtype=torch.float64)

    others = ["doc_to_query", "query_to_query", "doc_to_doc"]
    chosen = draw.choice([[], others[:1], draw.sample(others, draw.randint(1, 3))])
    arguments["directions"] = (*chosen, "query_to_doc")
    if len(chosen) < 2 and chosen == others[: len(chosen)] and draw.random() < 0.5:
        arguments["partition_mode"] = "per_direction"
    if draw.random() < 0.4:
        arguments["negatives"] = vectors(rows, draw.randint(1, 2), width)
        case = case._replace(negative_split=case.split)
        if "negative_ids" in arguments:
            shape = arguments["negatives"].shape[:2]
            arguments["negative_ids"] = arguments["ids"][torch.randint(rows, shape)]
    if draw.random() < 0.4:
        arguments["query_ids"] = torch.randint(rows, (rows,)) - 2**62
    if draw.random() < 0.5:
        arguments["false_negative_margin"] = draw.choice([-0.3, 0.0, 0.1])
    if draw.random() < 0.3:
        given = [arguments[x] for x in ("queries", "documents", "negatives") if x in arguments]
        arguments["guide"] = tuple(vectors(*each.shape[:-1], 3) for each in given)
    elif draw.random() < 0.5:
        arguments["shared_negatives"] = vectors(draw.choice([0, 1, most_rows]), width)
    if draw.random() < 0.3 and {"negatives", "shared_negatives"} & arguments.keys():
        arguments["in_batch"] = False
    arguments["return_stats"] = draw.random() < 0.5
    if seed % 5 < 3 and set(chosen) <= {"doc_to_doc"}:
        spread = 300 if seed % 5 == 2 and max(scales) > 100 else 3  # beyond any common shift
        for source in LOG_Q.keys() & arguments.keys():
            arguments[LOG_Q[source]] = spread * (arguments[source][..., 0].sin() - 1)
    names = [x for x in ("queries", "documents", "negatives", "logit_scale") if x in arguments]
    return case._replace(frozen=draw.sample(names, draw.choice([0, 0, 1, 2])))


def random_distillation(seed, scales, most_rows=9, widths=(2, 7)):
    case, draw = random_case("clip_loss", seed, scales, most_rows, widths), random.Random(-seed)
    teacher = arguments_for("clip_loss", sum(case.split), 4, draw.choice(scales))
    arguments = {name: case.arguments[name] for name in ("a", "b", "logit_scale", "normalize")}
    arguments |= {f"teacher_{name}": value for name, value in teacher.items()}
    arguments["both_directions"] = draw.random() < 0.6
    frozen = draw.choice([(), (), ("a",), ("b",), ("a", "b")])
    return case._replace(loss="distillation_loss", arguments=arguments, frozen=frozen)


def value_and_gradients(function, arguments, frozen=(), **options):
    """The loss and each gradient by name; None for those in ``frozen``."""
    dtype = torch.promote_types(next(iter(arguments.values())).dtype, torch.float32)
    leaves = {
        name: torch.tensor(value, dtype=dtype) if name in NUMBERS else value.clone()
        for name, value in arguments.items()
        if name in NUMBERS or (_is_float(value) and name not in ("weights", *LOG_Q.values()))
    }
    for name, leaf in leaves.items():
        leaf.requires_grad_(name not in frozen)
    value = function(**arguments | leaves | options)
    value, stats = value if isinstance(value, tuple) else (value, {})
    value.backward()
    return {"loss": value.detach(), **stats} | {name: leaf.grad for name, leaf in leaves.items()}


def densely(case):
    return value_and_gradients(getattr(dense, f"dense_{case.loss}"), case.arguments, case.frozen)


def in_one_process(case, **options):
    return value_and_gradients(getattr(losses, case.loss), case.arguments, case.frozen, **options)


def own_part(case):
    def share(name, value):
        if name == "guide":
            return tuple(map(share, ("queries", "documents", "negatives"), value))
        if name.startswith("shared"):
            return value
        split = case.negative_split if name.startswith("negative") else case.split
        return own_rows(value, split) if isinstance(value, torch.Tensor) else value

    return case._replace(arguments={k: share(k, v) for k, v in case.arguments.items()})


def over_ranks(ranks, cases, *, half_products=False):
    """For each case, what one process would see once DDP had averaged the three ranks."""
    results = []
    for by_rank in zip(*ranks.run(_run_own_parts, cases, half_products), strict=True):
        joined = {}
        for name, first in by_rank[0].items():
            parts = [result[name] for result in by_rank]
            if first is None or not first.ndim:  # the same bits on every rank
                torch.testing.assert_close(parts, [first] * 3, rtol=0, atol=0, equal_nan=True)
                joined[name] = first
            else:
                joined[name] = torch.cat(parts).double() / 3
        results.append(joined)
    return results


def _run_own_parts(cases, half_products):
    results = []
    for index, case in enumerate(cases):
        products = WideProducts() if half_products else contextlib.nullcontext()
        with algorithms_of(case.backend), tiles_of(SMALL_TILES), products, as_large(index & 2):
            results.append(in_one_process(own_part(case)))
    return results


def as_large(is_large=True):
    """Each rank scores only its own rows, as it does in a large batch."""
    limits = dict.fromkeys(("_REPLICATED_WORK_ON_CPU", "_REPLICATED_WORK"), -1)
    return mock.patch.multiple(_global_batch, **limits) if is_large else contextlib.nullcontext()


def tiles_of(tiling):
    return mock.patch.object(_torch_kernels, "CPU_TILING", tiling)


def relative_errors(actual, exact):
    """By name. Where the exact value nearly vanishes, the error counts against a floor."""
    return {
        name: ((actual[name] - value).norm() / value.norm().clamp(min=1e-3)).item()
        for name, value in exact.items()
        if value is not None
    }


class WideProducts(TorchDispatchMode):
    """Gives the CPU what CUDA has: products of half-precision matrices into float32."""

    used = 0

    def __enter__(self):
        _products.has_wide_products.cache_clear()
        _products.has_wide_sums.cache_clear()
        return super().__enter__()

    def __exit__(self, *error):
        _products.has_wide_products.cache_clear()
        _products.has_wide_sums.cache_clear()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "addmm.dtype_out":
            self.used += 1
            return torch.addmm(*(each.float() for each in args[:3]), **kwargs)
        if function.__name__ not in ("mm.dtype", "mm.dtype_out"):
            return function(*args, **(kwargs or {}))
        left, right, dtype = args
        assert left.dtype == right.dtype != dtype == torch.float32
        self.used += 1
        return torch.mm(left.float(), right.float(), **(kwargs or {}))


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()
