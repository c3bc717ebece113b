"""The private names of torch that the package uses, each under a test."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
BatchNorm = torch.nn.modules.batchnorm._BatchNorm  # of all dimensions, lazy and synced
# For an operator: a CUDA graph would replay its kernels without the host's work between them.
RUNS_ON_THE_HOST: dict[str, Any] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)
_HOOK_KEY = -1  # torch numbers its own hooks from 0


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """``torch.compiler.disable``, without loading the compiler, and Triton with it."""
    disabled = torch._disable_dynamo(function)  # loads the compiler when it is called

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    # The compiler limits the variants of each code object, so the wrappers must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


def has_memory_budget() -> bool:
    """Whether the compiler may run any operator again in the backward pass. It can trace this."""
    return torch._functorch.config.activation_memory_budget < 1


def group_by_name(name: str) -> ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def free_without_the_gil(group: ProcessGroup) -> None:
    """Have Python hold a gloo group's backend a moment longer than the group.

    The destructor joins threads that may need the GIL to free a tensor. On torch 2.6, only the
    backend's own Python object lets go of the GIL for that, so the group's may hang.
    """
    weakref.finalize(group, id, group._get_backend(torch.device("cpu"))).atexit = False


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether FSDP or FSDP2 gathers its parameters. By name, as importing FSDP takes a second."""
    names = (cls.__name__ for cls in type(module).__mro__)
    return not {"FSDPModule", "FullyShardedDataParallel"}.isdisjoint(names)


@contextlib.contextmanager
def marked_as_replicated(module: torch.nn.Module) -> Iterator[None]:
    """FSDP and FSDP2 both skip a module with the mark of torch's composable ``replicate``.

    Their public options for this belong to calls that the user makes in ``configure_model``.
    """
    from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

    vars(module)[REGISTRY_KEY] = {"replicate": RegistryItem()}
    try:
        yield
    finally:
        vars(module).pop(REGISTRY_KEY, None)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether it came from ``torch.compile(module)``. This loads the compiler."""
    from torch._dynamo import OptimizedModule

    return isinstance(module, OptimizedModule)


@contextlib.contextmanager
def global_forward_pre_hook(hook: Callable[..., None]) -> Iterator[None]:
    """It nests, for one and the same ``hook``.

    The public way gives the hook a new key each time, for which the compiler would compile again.
    """
    hooks = torch.nn.modules.module._global_forward_pre_hooks
    is_outermost = _HOOK_KEY not in hooks
    hooks[_HOOK_KEY] = hook
    try:
        yield
    finally:
        if is_outermost:
            hooks.pop(_HOOK_KEY, None)


def is_transformed() -> bool:
    """Whether a transform of ``torch.func`` is running."""
    return torch._C._are_functorch_transforms_active()


def count_writes(tensor: torch.Tensor) -> int:
    """Unlike a comparison of values, this finds a change without a wait for the device."""
    return tensor._version


def without_compiling() -> contextlib.AbstractContextManager[object]:
    """Compiled code runs as it was written. This does not load the compiler."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def after_backward(callback: Callable[[], None]) -> None:
    """Call this in a backward pass. ``callback`` runs at its end, after DDP has averaged."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))  # behind those that the rest of the pass adds


def ddp_in_forward() -> DistributedDataParallel | None:
    return DistributedDataParallel._get_active_ddp_module()


def begin_ddp_forward(wrapper: DistributedDataParallel) -> None:
    """What DDP does before it calls its module, such as the broadcast of buffers."""
    type(wrapper)._pre_forward(wrapper, None)


def end_ddp_forward(wrapper: DistributedDataParallel, output: Result) -> Result:
    """What DDP does with its module's output: it prepares to average the gradients."""
    return wrapper._post_forward(output)


@contextlib.contextmanager
def replaced_ddp_steps(
    wrapper: DistributedDataParallel, prepare: Callable[..., Any]
) -> Iterator[None]:
    """DDP does neither. It calls its module on the args and kwargs that ``prepare`` returns."""
    steps = {"_pre_forward": prepare, "_post_forward": lambda output: output}
    before = {name: vars(wrapper)[name] for name in steps if name in vars(wrapper)}
    vars(wrapper).update(steps)
    try:
        yield
    finally:
        for name in steps:
            del vars(wrapper)[name]
        vars(wrapper).update(before)


def has_comm_hook(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._comm_hooks)


def ddp_progress(wrapper: DistributedDataParallel) -> object | None:
    """A value that changes whenever DDP averages. None if it averages by other means."""
    if wrapper._use_python_reducer or wrapper._delay_all_reduce_params:
        return None
    is_past_first_pass = getattr(wrapper, "_static_graph_delay_allreduce_enqueued", False)
    return wrapper.reducer.get_backward_stats(), is_past_first_pass


def process_groups() -> list[ProcessGroup]:
    """All that this process belongs to, whoever made them."""
    return list(dist.distributed_c10d._world.pg_map)


def count_collectives(group: ProcessGroup) -> int | None:
    """A number that grows with each collective in ``group``. None unless its backend counts."""
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:  # gloo and NCCL do
        return None
