"""Matches the ranks' logged values by name, where Lightning matches them by position."""

from lightning_gather.strategies._logs._by_name import LogsByName, add_logging_advice

__all__ = ["LogsByName", "add_logging_advice"]
