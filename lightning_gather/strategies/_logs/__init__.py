"""Joins the ranks' logged values by name, where Lightning keeps them apart or goes by position."""

from lightning_gather.strategies._logs._by_name import Logs, add_advice

__all__ = ["Logs", "add_advice"]
