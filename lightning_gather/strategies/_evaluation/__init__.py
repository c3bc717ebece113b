"""Exact evaluation: each sample counts once, on any number of ranks."""

from lightning_gather.strategies._evaluation._direct_calls import warn_of_sent_stand_in
from lightning_gather.strategies._evaluation._exact import ExactEvaluation
from lightning_gather.strategies._evaluation._synchronizer import add_advice

__all__ = ["ExactEvaluation", "add_advice", "warn_of_sent_stand_in"]
