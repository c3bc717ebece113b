"""GradCache: an encoder's output for a whole batch, in the memory of one chunk."""

from lightning_gather.losses._grad_cache._forward import chunked_forward

__all__ = ["chunked_forward"]
