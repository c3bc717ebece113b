"""A loss as one operator of a compiled graph.

The operator runs the eager function, checks and collectives included, and returns its gradients
with its value. So the compiler sees no sizes but the arguments', and errors reach every rank.
"""

import contextlib
import functools
import inspect
import itertools
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import StepState, current_step, name_group
from lightning_gather._precision import accumulation_dtype
from lightning_gather._torch_internals import (
    RUNS_ON_THE_HOST,
    group_by_name,
    has_memory_budget,
    never_compiled,
)
from lightning_gather.losses._engine._graph import (
    known_gradients,
    refuse_second_derivative,
    without_rank_weight,
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TRAINED_NUMBERS = "logit_scale", "logit_bias"
_NUMBERS = *_TRAINED_NUMBERS, "teacher_logit_scale"
_FLOAT = "float"  # the place of a tensor that stands for one
with torch.inference_mode(False):
    # An input that makes the loss need a gradient on an empty rank, where nothing else may.
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def _new_ticket() -> Tensor:
    with torch.inference_mode(False):  # or the next graph would need a variant for it
        return torch.zeros((), dtype=torch.int64, device="cpu")


class _Chain:
    """Each call takes the last one's ticket, so the compiler cannot drop, merge or reorder calls.

    It would do so differently on an empty rank, and inductor even with an ordered effect. As a side
    effect, this also keeps a loss out of a compiled checkpoint, which would run it again at will.
    """

    def __init__(self) -> None:
        self.ticket = _new_ticket()


class _Loss(NamedTuple):
    function: Callable[..., Any]
    vectors: tuple[str, ...]
    stats: tuple[str, ...]
    by_argument: Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class _Call(NamedTuple):
    """All of a call but its tensors. It is JSON in the graph, which the compiler caches on disk."""

    loss: str
    places: list[list[Any]]  # each tensor's argument, and None, `_FLOAT` or its index in a tuple
    trained: list[int]  # the tensors that get a gradient
    settings: list[list[Any]]  # the other arguments, by name
    group: str
    autocast: str  # the dtype on the tensors' device, if it is on
    stats: list[str]


_chain = _Chain()
_losses: dict[str, _Loss] = {}
_steps: dict[int, StepState] = {}  # by the number on a ticket, for as long as the ticket lives
_ticket_numbers = itertools.count()


def compiled_whole(
    *vectors: str,
    stats: tuple[str, ...] = (),
    by_argument: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] = dict,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Makes a loss function one node of a compiled graph. It must end in ``attach_gradients``.

    ``vectors`` names the embeddings that can get a gradient, and ``stats`` what ``return_stats``
    adds. ``by_argument`` renames the gradients, if the function attaches them under other names.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name, eager = function.__name__, never_compiled(function)
        parameters = inspect.signature(function).parameters.values()
        positional = tuple(x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD)
        _losses[name] = _Loss(function, vectors, stats, by_argument)

        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            # Under a budget, each rank would decide by its own sizes whether to repeat the call.
            # An ordered effect would forbid that, but fails in the graphs that DDP splits.
            if torch.compiler.is_compiling() and not has_memory_budget():
                arguments = {**dict(zip(positional, args)), **kwargs}  # noqa: B905
                if len(arguments) == len(args) + len(kwargs) and _is_traceable(arguments):
                    return _trace(name, vectors, stats, arguments)
            return eager(*args, **kwargs)

        # The compiler limits the variants of each code object, so the wrappers must not share one.
        call.__code__ = call.__code__.replace(co_name=name)
        return functools.wraps(function)(call)

    return decorate


def _is_traceable(arguments: dict[str, Any]) -> bool:
    """Not a list of ids, say, for each of which the compiler would make a new graph."""
    for name, value in arguments.items():
        if name == "group":
            is_fit = value is None or isinstance(value, ProcessGroup)
        elif isinstance(value, (tuple, list, set, frozenset)):  # no unions for torch 2.6's compiler
            kinds = {"directions": str, "guide": (Tensor, type(None))}.get(name)
            is_fit = kinds is not None and all([isinstance(each, kinds) for each in value])  # type: ignore[arg-type] # noqa: C419
        else:
            is_fit = value is None or isinstance(value, (Tensor, bool, int, float, str))
        if not is_fit:
            return False
    return any([isinstance(value, Tensor) for value in arguments.values()])  # noqa: C419


def _trace(
    loss: str, vectors: tuple[str, ...], stats: tuple[str, ...], arguments: dict[str, Any]
) -> Any:
    group, tensors = name_group(arguments.pop("group", None)), []
    places: list[list[Any]] = []
    settings: list[list[Any]] = []
    for name, value in arguments.items():
        # As a constant, a number on a schedule would need a new graph at every step.
        if isinstance(value, (int, float)) and (
            name in _NUMBERS or (isinstance(value, float) and value != 0)
        ):
            tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
            places.append([name, _FLOAT])
        elif isinstance(value, Tensor):
            tensors.append(value)
            places.append([name, None])
        elif name == "guide" and isinstance(value, (tuple, list)):
            tensors += [each for each in value if each is not None]
            places += [[name, at] for at, each in enumerate(value) if each is not None]
            settings.append([name, [None] * len(value)])
        else:
            settings.append([name, sorted(value) if isinstance(value, (set, frozenset)) else value])
    trained, is_blank = [], False
    for index, (name, _) in enumerate(places):
        is_blank = is_blank or (name == vectors[0] and tensors[index].numel() == 0)
        is_trained = name in vectors or name in _TRAINED_NUMBERS
        if is_trained and tensors[index].requires_grad and torch.is_grad_enabled():
            trained.append(index)
        else:
            tensors[index] = tensors[index].detach()
    if is_blank and not trained:
        tensors.append(_ANCHOR)
    kind = _device_of(tensors).type
    is_autocast = kind not in ("cpu", "meta") and torch.is_autocast_enabled(kind)
    autocast = str(torch.get_autocast_dtype(kind)) if is_autocast else ""
    stats = stats if arguments.get("return_stats") else ()
    call = _to_json([loss, places, trained, settings, group, autocast, stats])
    value, _chain.ticket, *rest = _run_loss(tensors, call, _chain.ticket)
    return (value, {name: rest[at].detach() for at, name in enumerate(stats)}) if stats else value


def _to_json(value: Any) -> str:
    """In terms that the compiler can trace."""
    if isinstance(value, (list, tuple)):
        return "[" + ",".join([_to_json(each) for each in value]) + "]"
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    if isinstance(value, bool):
        return "true" if value else "false"
    return "null" if value is None else f"{value}"


@functools.lru_cache(maxsize=256)
def _read(call: str) -> _Call:
    return _Call(*json.loads(call, strict=False))


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    for tensor in tensors:
        if tensor.device.type != "cpu":
            return tensor.device
    return tensors[0].device


def _empty_results(tensors: Sequence[Tensor], call: str, after: Tensor) -> list[Tensor]:
    """The loss, a ticket for its step, the statistics and the gradients."""
    known = _read(call)
    vectors = _losses[known.loss].vectors
    dtypes = [
        x.dtype for x, (name, _) in zip(tensors, known.places, strict=False) if name in vectors
    ]
    dtype, device = accumulation_dtype(*dtypes), _device_of(tensors)
    loss, *stats = (torch.empty((), dtype=dtype, device=device) for _ in (0, *known.stats))
    gradients = [
        torch.empty(x.shape, dtype=accumulation_dtype(x.dtype), device=x.device)
        for x in map(tensors.__getitem__, known.trained)
    ]
    return [loss, _new_ticket(), *stats, *gradients]


@torch.library.custom_op(
    "lightning_gather::loss",
    mutates_args=(),
    schema="(Tensor[] tensors, str call, Tensor after) -> Tensor[]",
    **RUNS_ON_THE_HOST,
)
def _run_loss(tensors: Sequence[Tensor], call: str, after: Tensor) -> list[Tensor]:
    known, results = _read(call), _empty_results(tensors, call, after)
    value, stats, gradients = _evaluate(known, tensors, results[0].device.type)
    number = next(_ticket_numbers)
    _steps[number] = current_step()
    weakref.finalize(results[1].fill_(number).untyped_storage(), _steps.pop, number)
    found = [value, results[1], *map(stats.__getitem__, known.stats)]
    found += [gradients.get(known.places[index][0]) for index in known.trained]
    return list(map(_as_promised, found, results))


def _evaluate(known: _Call, tensors: Sequence[Tensor], device_type: str) -> tuple[Any, Any, Any]:
    loss, arguments = _losses[known.loss], {name: value for name, value in known.settings}  # noqa: C416
    with contextlib.ExitStack() as stack:
        if is_trained := bool(known.trained) or len(tensors) > len(known.places):
            stack.enter_context(torch.inference_mode(False))  # an operator runs below autograd
            # A checkpoint around the graph must not take the inner node's tensors for its own.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_same, _same))
        stack.enter_context(torch.set_grad_enabled(is_trained))
        if known.autocast:  # a compiled graph runs with it turned off
            dtype = getattr(torch, known.autocast.removeprefix("torch."))
            stack.enter_context(torch.autocast(device_type, dtype))
        for index, (name, place) in enumerate(known.places):
            leaf = tensors[index].detach()
            leaf = leaf.requires_grad_() if index in known.trained else leaf
            if isinstance(place, int):
                arguments[name] = *arguments[name][:place], leaf, *arguments[name][place + 1 :]
            else:
                arguments[name] = leaf.item() if place == _FLOAT else leaf
        result = loss.function(
            **arguments, group=group_by_name(known.group) if known.group else None
        )
        value, stats = result if known.stats else (result, {})
        return value.detach(), stats, loss.by_argument(known_gradients(value))


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _as_promised(found: Tensor | None, empty: Tensor) -> Tensor:
    """In the format of ``empty``, and in memory of its own, which the graph may write to."""
    if found is None or found.numel() != empty.numel():  # as for a stand-in's rows
        return empty.zero_()
    is_alike = (found.dtype, found.device) == (empty.dtype, empty.device)
    is_whole = found.is_contiguous() and found.untyped_storage().nbytes() == empty.nbytes
    if found is empty or (is_alike and is_whole and empty.numel() > 1):
        return found.view(empty.shape) if found.ndim else found
    return empty.copy_(found.reshape(empty.shape))


@torch.library.custom_op(
    "lightning_gather::weight_of_rows",
    mutates_args=(),
    schema="(Tensor weight, Tensor ticket) -> Tensor",
    **RUNS_ON_THE_HOST,
)
def _weight_of_rows(weight: Tensor, ticket: Tensor) -> Tensor:
    """An operator, since the rank's weight is known only after the forward pass, and varies."""
    result = without_rank_weight(weight, _steps.get(int(ticket)) or current_step())
    return result.clone() if result is weight else result


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.count, ctx.call = len(inputs[0]), _read(inputs[1])
    ctx.save_for_backward(output[1], *output[2 + len(ctx.call.stats) :])


def _backward(ctx: Any, weights: list[Tensor]) -> tuple[Any, None, None]:
    if torch.is_grad_enabled():
        refuse_second_derivative()
    (ticket, *gradients), known = ctx.saved_tensors, ctx.call
    of_rows, results = _weight_of_rows(weights[0], ticket), [None] * ctx.count
    for index, gradient in zip(known.trained, gradients, strict=True):
        weight = weights[0] if known.places[index][0] in _NUMBERS else of_rows
        results[index] = gradient * weight.to(gradient.device)
    return results, None, None


_run_loss.register_fake(_empty_results)
_run_loss.register_autograd(_backward, setup_context=_remember)
_weight_of_rows.register_fake(lambda weight, ticket: torch.empty_like(weight))
