"""Which kernels an ``impl`` stands for, and the check under which ``"auto"`` takes Triton."""

import functools
import importlib.util
import warnings
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lightning_gather._similarity import _maxsim, _torch_vectors
from lightning_gather._similarity._interface import ScoreMatrix, TileKernels, VectorKernels
from lightning_gather._similarity._maxsim import BestTokens, MaxSimKind
from lightning_gather._similarity._products import HALF_DTYPES
from lightning_gather._similarity._samples import TileKind, VectorKind, agree
from lightning_gather._similarity._torch_kernels import TorchKernels

Impl = Literal["auto", "torch", "triton"]
TORCH_VECTORS: VectorKernels = _torch_vectors
_Kind = TileKind | VectorKind | MaxSimKind

_WIDEST_TOKEN = 256  # whose blocks fit in the shared memory of one Triton instance
_IMPLS = get_args(Impl)
_WIDEST_ROW = 2**14  # that the registers of one Triton instance hold
_passed: set[tuple[_Kind, torch.device]] = set()
_failed: set[torch.device] = set()


def check_impl(impl: Any) -> None:
    if impl not in _IMPLS:
        raise ValueError(f"impl must be one of {_IMPLS}, but got {impl!r}.")


def choose_tile_kernels(impl: Impl, matrix: ScoreMatrix) -> TileKernels:
    device = matrix.logits.rows.values.device
    if (impl == "triton" or has_triton(device)) and _takes_triton(
        impl, TileKind.of(matrix), device
    ):
        return _triton().TritonKernels(matrix)
    return TorchKernels(matrix)


def choose_vector_kernels(
    impl: Impl, given: Tensor, dtype: torch.dtype, normalize: bool
) -> VectorKernels:
    """For ``(n, d)`` embeddings that become an operand of ``dtype``. Raises if ``impl`` cannot."""
    if impl != "triton" and not has_triton(given.device):
        return TORCH_VECTORS
    kind = VectorKind(dtype, given.dtype, given.shape[1], normalize)
    if impl == "triton":
        if importlib.util.find_spec("triton") is None:
            raise ValueError('impl="triton" needs the triton package, which is not installed.')
        if dtype == torch.float64:
            raise TypeError('impl="triton" takes bfloat16, float16 and float32, but got float64.')
        _triton().check_device(given.device)
    if 0 < kind.width <= _WIDEST_ROW and _takes_triton(impl, kind, given.device):
        return _triton().TritonVectors()
    return TORCH_VECTORS


def choose_best_tokens(queries: Tensor) -> BestTokens:
    """For ``(tokens, d)`` in the dtype of the products. In float32 the vendor's are faster."""
    kind = MaxSimKind(queries.dtype, queries.shape[1])
    is_fit = kind.dtype in HALF_DTYPES and kind.width <= _WIDEST_TOKEN
    if is_fit and _takes_triton("auto", kind, queries.device):
        return _triton_best_tokens()
    return _maxsim.best_tokens


@functools.cache
def has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def passes_check(kind: _Kind, device: torch.device) -> bool:
    """Whether Triton agrees with torch on a sample. A device that fails once keeps to torch."""
    if device not in _failed and (kind, device) not in _passed:
        if fault := _find_fault(kind, device):
            _failed.add(device)
            warnings.warn(
                f"The losses' Triton kernels failed their check on {device}, so the slower torch "
                f'kernels are used there. impl="torch" skips the check. The cause: {fault}',
                stacklevel=2,
            )
        else:
            _passed.add((kind, device))
    return device not in _failed


def _takes_triton(impl: Impl, kind: _Kind, device: torch.device) -> bool:
    if impl != "auto":
        return impl == "triton"
    return kind.dtype != torch.float64 and has_triton(device) and passes_check(kind, device)


def _find_fault(kind: _Kind, device: torch.device) -> str | None:
    try:
        if isinstance(kind, TileKind):
            results = [kind.run(each, device) for each in (_triton().TritonKernels, TorchKernels)]
        elif isinstance(kind, MaxSimKind):
            results = [kind.run(x, device) for x in (_triton_best_tokens(), _maxsim.best_tokens)]
        else:
            results = [kind.run(x, device) for x in (_triton().TritonVectors(), TORCH_VECTORS)]
    except torch.OutOfMemoryError:  # says nothing of the kernels
        raise
    except Exception as error:  # a missing C compiler, an old card, a release that has changed
        return f"{type(error).__name__}: {error}"
    return None if agree(results[0], results[1], kind.dtype) else f"the results differ for {kind}."


def _triton_best_tokens() -> BestTokens:
    from lightning_gather._similarity import _triton_maxsim

    return _triton_maxsim.best_tokens


def _triton() -> Any:
    """Not at the top, since importing Triton takes a second and it may be missing."""
    from lightning_gather._similarity import _triton_kernels

    return _triton_kernels
