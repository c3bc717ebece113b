"""A simulated accelerator, ``sim``, and a backend with NCCL's rules for it, ``simccl``.

A ``sim`` tensor is a plain ``torch.Tensor`` on torch's PrivateUse1 key, whose storage points into
CPU memory, so its values, views and aliasing are real. Each operator that has a CUDA kernel gets a
kernel here that checks CUDA's rules on devices, is counted, and runs the CPU kernel. All other
operators decompose as they do on CUDA.

It shows nothing of time, of streams, of Triton or of code behind ``is_cuda``. ``install`` cannot
be undone, so tests reach the device through the ``simulated`` fixture, which has its own processes.
"""

from tests.simulator.counts import counting
from tests.simulator.device import BACKEND, IS_SUPPORTED, NEEDS, install
from tests.simulator.memory import NAME, traits, with_traits

__all__ = [
    "BACKEND",
    "IS_SUPPORTED",
    "NAME",
    "NEEDS",
    "counting",
    "install",
    "traits",
    "with_traits",
]
