"""Validation, test and prediction in which each sample counts once."""

from lightning_gather.strategies._evaluation._exact import ExactEvaluation, add_advice

__all__ = ["ExactEvaluation", "add_advice"]
