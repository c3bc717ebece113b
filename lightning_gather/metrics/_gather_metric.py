"""The base class for metrics that need every sample of the epoch."""

from typing import Any

from lightning_gather._tree import first_of_each_id, map_columns, num_rows, take_rows
from lightning_gather.metrics._sync import (
    JoinedStates,
    NestedListMetric,
    NoDataError,
    call_name,
    no_data_message,
)


class GatherMetric(NestedListMetric):
    """A ``torchmetrics.Metric`` with gather states, which hold anything that ``all_gather`` takes.

    ``update`` appends to a gather state. ``compute`` sees it joined over updates and then over
    ranks, detached, with rows aligned across states, on one process too. States from ``add_state``
    work as usual and travel in the same gather.

    Every rank must call ``compute``, each time. Ranks may have made different numbers of updates,
    or none.

    Args:
        id_state: A gather state with an id for each row. ``compute`` sees the gather states sorted
            by it, with the first row of each id. This drops the samples that a sampler repeats.
        kwargs: As for ``Metric``, except that ``compute_with_cache`` is off by default.

    Examples:
        >>> import torch
        >>> class Worst(GatherMetric):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.add_gather_state("losses")
        ...         self.add_gather_state("names")
        ...     def update(self, losses, names):
        ...         self.losses.append(losses)
        ...         self.names.append(names)
        ...     def compute(self):
        ...         return self.names[self.losses.argmax()]
        >>> worst = Worst()
        >>> worst.update(torch.tensor([0.1, 0.9]), ["cat", "dog"])
        >>> worst.update(torch.tensor([0.4]), ["fox"])
        >>> worst.compute()
        'dog'
    """

    def __init__(self, *, id_state: str | None = None, **kwargs: Any) -> None:
        if kwargs.get("dist_sync_fn") is not None:
            raise ValueError("A GatherMetric takes no dist_sync_fn; pass process_group instead.")
        # With a cache, a rank that had no new update would skip the gather.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self.id_state = id_state

    def add_gather_state(self, name: str, *, persistent: bool = False) -> None:
        """Add a state that is a list in ``update``, and its items joined in ``compute``.

        A state to which no rank appended anything is an empty list in ``compute``.

        Args:
            name: The attribute that holds the state.
            persistent: Whether ``state_dict`` holds this rank's items.
        """
        self.add_state(name, [], dist_reduce_fx=None, persistent=persistent)
        if name not in self._gather_state_names:
            self._gather_state_names = [*self._gather_state_names, name]

    def _finish_joined_states(self, joined: JoinedStates) -> dict[str, Any]:
        states = joined.states
        names = [name for name in self._gather_state_names if name in states]
        gathered = {name: states[name] for name in names if states[name] is not None}
        if not joined.has_data and len(self._gather_state_names) == len(self.metric_state):
            raise NoDataError(no_data_message(self))
        if self.id_state is not None:
            gathered = self.__drop_repeats(gathered, call_name(self))
        return states | {name: gathered.get(name, []) for name in names}

    def __drop_repeats(self, states: dict[str, Any], call: str) -> dict[str, Any]:
        if self.id_state is None or self.id_state not in self._gather_state_names:
            raise ValueError(
                f"id_state must be one of the gather states {self._gather_state_names}, "
                f"but got {self.id_state!r}."
            )
        ids = states.get(self.id_state, [])
        rows = first_of_each_id(ids, f"{call}: {self.id_state}")

        def select(path: str, column: Any) -> Any:
            if num_rows(column) != len(ids):
                raise ValueError(
                    f"{call}: {path} has {num_rows(column)} rows but {self.id_state} has "
                    f"{len(ids)}. With id_state, each gather state needs one row for each id."
                )
            return take_rows(column, rows)

        return map_columns(select, states, "")
