"""Keeps each rank's finished steps of a prediction, so that a second run need not repeat them."""

from lightning_gather.callbacks._resuming._callback import ResumableCallback

__all__ = ["ResumableCallback"]
