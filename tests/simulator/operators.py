"""A kernel for each operator that has one on CUDA, and CUDA's autocast."""

import contextlib
import functools

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulator import batch_norm, rules, transfers
from tests.simulator.counts import note
from tests.simulator.memory import (
    CPU_KEYS,
    NAME,
    adopt,
    allocate,
    host_view,
    is_computed,
    is_sim,
    point_at,
    traits,
    with_memory,
)

aten = torch.ops.aten
generator = torch.Generator()  # the device's own, so that a replay must restore it

# Their CPU kernels touch only sizes and strides, and keep the tensor's device.
_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_METADATA |= {"is_set_to", "set_"}
# Left to decompose, the first would count as a copy for each piece, and the others would fail.
_UNDECOMPOSED = ["split_with_sizes_copy.out", "convolution", "convolution_backward"]
_AUTOCAST_LOWERS = ["mm", "addmm", "bmm", "baddbmm", "mv", "matmul", "linear"]
_AUTOCAST_WIDENS = ["layer_norm", "softplus", "exp", "log", "logsumexp", "nll_loss"]
_AUTOCAST_SETS_DTYPE = {"softmax.int": 2, "log_softmax.int": 2, "linalg_vector_norm": 4}  # at
# These read little or nothing of their `self`.
_SPARSE_READERS = {"fill_", "zero_", "index", "index_select", "gather"}
_SPARSE_READERS |= {"nll_loss_forward", "nll_loss_backward"}

_libraries = []  # a registration ends with its Library


def register():
    library, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, everything])
    kernels = {"copy_": transfers.copy, "_to_copy": transfers.to_copy}
    kernels["record_stream"] = lambda tensor, stream: None
    kernels |= {name: functools.partial(_run, _op(name), _op(name)) for name in _UNDECOMPOSED}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "aten" and _has_kernel(name, "CUDA") and (kernel := _kernel_for(name)):
            kernels[name] = kernel
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST_LOWERS + _AUTOCAST_WIDENS:
        kernel = functools.partial(_autocast, _op(name), name in _AUTOCAST_LOWERS)
        library.impl(name, kernel, "AutocastPrivateUse1")
    for name, position in _AUTOCAST_SETS_DTYPE.items():
        kernel = functools.partial(_autocast_result, _op(name), position)
        library.impl(name, kernel, "AutocastPrivateUse1")


def _op(full_name):
    name, _, overload = full_name.partition(".")
    return getattr(getattr(aten, name), overload or "default")


def _has_kernel(full_name, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{full_name}", key)


def _kernel_for(full_name):
    """None for what only CUDA has, such as ``_foreach_add``, which then goes tensor by tensor."""
    op, (name, _, overload) = _op(full_name), full_name.partition(".")
    if name in _METADATA:
        return functools.partial(op.redispatch, CPU_KEYS)
    if name in ("empty", "empty_strided"):
        return functools.partial(allocate, op)
    if name in rules.PRODUCTS and overload in ("dtype", "dtype_out"):
        return functools.partial(_run, op, functools.partial(_half_product, getattr(torch, name)))
    if full_name in batch_norm.KERNELS:
        return functools.partial(_run, op, batch_norm.KERNELS[full_name])
    if name in ("logaddexp", "logaddexp2"):
        return functools.partial(_run, op, functools.partial(_logaddexp, op))
    return functools.partial(_run, op, op) if _has_kernel(full_name, "CPU") else None


def _run(op, kernel, *args, **kwargs):
    """Run ``kernel`` on the CPU's views of the tensors, and hand back ``sim`` tensors."""
    name, schema = op.overloadpacket.__name__, op._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written = tree_leaves([given.get(each.name) for each in schema.arguments if each.is_write])
    rules.check(name, args, kwargs, written)
    tensors = {id(each): each for each in tree_leaves(given) if is_sim(each)}
    is_skipped = not is_computed(*tensors.values())
    views = {key: (_shape_of if is_skipped else host_view)(each) for key, each in tensors.items()}
    args, kwargs = tree_map_only(Tensor, lambda x: views.get(id(x), x), (args, kwargs))
    if not torch._C._should_allow_numbers_as_tensors(name):
        args = [_as_operand(*pair, args) for pair in zip(args, schema.arguments, strict=False)]
    if "device" in kwargs:
        kwargs["device"] = "meta" if is_skipped else "cpu"
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with _device_randomness() if is_random else contextlib.nullcontext():  # noqa: SIM117
        with torch._C._DisableAutocast():  # the CPU's autocast has no say here
            result = kernel(*args, **kwargs)
    for tensor in filter(is_sim, written):  # `out=` and `resize_` may have changed the layout
        if not is_skipped or tensor.shape != views[id(tensor)].shape:
            point_at(tensor, with_memory(views[id(tensor)]))
    originals = {id(views[key]): each for key, each in tensors.items()}
    result = tree_map_only(
        Tensor, lambda x: originals[id(x)] if id(x) in originals else adopt(with_memory(x)), result
    )
    if name not in ("resize_", "_local_scalar_dense"):
        _note_launch(name, given, result)
    return result


def _note_launch(name, given, result):
    unread = ("out", "self") if given.get("beta") == 0 or name in _SPARSE_READERS else ("out",)
    read = [value for key, value in given.items() if key not in unread]
    nbytes = sum(_distinct_bytes(each) for each in tree_leaves((read, result)) if is_sim(each))
    matrices = [*filter(is_sim, read), result][-3:] if name in rules.PRODUCTS else []
    if nbytes:
        operands = tuple((each.dtype, tuple(each.shape), each.stride()) for each in matrices)
        if (
            matrices
            and matrices[0].dtype == torch.float32
            and torch.backends.cuda.matmul.allow_tf32
        ):
            name += " in TF32"
        note("launch", name, nbytes, operands=operands)


def _distinct_bytes(tensor):
    """An expanded tensor is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _shape_of(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _as_operand(value, spec, args):
    """``x ^ 1`` reaches Python with a number where the schema has a Tensor."""
    if not (isinstance(value, int | float | complex) and str(spec.type) == "Tensor"):
        return value
    other = next(each for each in args if isinstance(each, Tensor))
    return torch.tensor(value, dtype=torch.result_type(other, value), device="cpu")


@contextlib.contextmanager
def _device_randomness():
    of_cpu = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_cpu)


def _half_product(product, *args, **kwargs):
    """``mm(out_dtype=)`` and its kin, which CUDA has and the CPU lacks."""
    *addend, left, right, out_dtype = args
    if not traits.half_products:
        raise NotImplementedError(f"{product.__name__}(out_dtype=) is not implemented for {NAME}")
    if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError("out_dtype must be the inputs' dtype, or float32 for half inputs")
    return product(*(each.to(out_dtype) for each in (*addend, left, right)), **kwargs)


def _logaddexp(op, a, b, **kwargs):
    if traits.stable_logaddexp:
        return op(a, b, **kwargs)
    if op.overloadpacket is aten.logaddexp2:
        return torch.log2(a.exp2() + b.exp2(), **kwargs)
    return torch.log(a.exp() + b.exp(), **kwargs)


def _autocast(op, lowers, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if lowers else torch.float32

    def cast(x):
        is_eligible = is_sim(x) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype) if is_eligible else x

    with torch.autocast(NAME, enabled=False):
        return op(*tree_map_only(Tensor, cast, args), **kwargs)


def _autocast_result(op, dtype_position, x, *args, **kwargs):
    """The result is float32, unless the caller has chosen."""
    is_free = len(args) < dtype_position and kwargs.get("dtype") is None
    if is_free and x.dtype in (torch.float16, torch.bfloat16):
        kwargs["dtype"] = torch.float32
    with torch.autocast(NAME, enabled=False):
        return op(x, *args, **kwargs)
