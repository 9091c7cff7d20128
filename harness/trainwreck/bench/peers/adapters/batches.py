"""For tools that look for a `dict`, and so pass over the `BatchEncoding` that most collators return."""

from collections.abc import Iterator, Mapping
from typing import Any


class PlainBatches:
    """A DataLoader whose batches are plain dictionaries."""

    def __init__(self, loader: Any) -> None:
        self._loader, self.dataset = loader, loader.dataset

    def __iter__(self) -> Iterator[Any]:
        return (dict(batch) if isinstance(batch, Mapping) else batch for batch in self._loader)
