"""What the core asks of the libraries that a script has imported. Each integration answers for its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:  # a watched process imports this file before the script imports torch
    import torch

    from trainwreck.run.measurements.weights import Checkpoint


@dataclass(frozen=True)
class Traits:
    """What a library knows of a model. The defaults are for a module that none of them knows."""

    follows_conventions: bool = False  # it takes `labels`, and its outputs have the usual names
    causal: bool = False  # it shifts `labels` itself
    encoder_decoder: bool = False
    reads_both_ways: bool = False
    virtual_tokens: int = 0  # prompt tuning puts them in front of each sequence, and so of the outputs

    def names(self) -> list[str]:
        return [name for name, holds in vars(self).items() if holds]


class Library:
    """Override what applies. A question goes to each library in turn, and None passes it on."""

    observers: ClassVar[Sequence[Any]] = ()  # Observer classes, for every run
    # A part of the recorder -> what it makes of a RunState once the model is known: an event, or None.
    at_start: ClassVar[Mapping[str, Callable[[Any], Any]]] = {}
    wrappers: ClassVar[Mapping[str, str]] = {}  # a wrapper's class name -> the attribute that holds the model
    rank_wrappers: ClassVar[Sequence[str]] = ()  # those of them that talk to other ranks

    def traits(self, model: torch.nn.Module) -> Traits | None:
        return None

    def name_of(self, model: torch.nn.Module) -> str | None:
        return None

    def model_settings(self, model: torch.nn.Module) -> dict[str, Any] | None:
        """Every library's answer counts."""
        return None

    def tied_embeddings(self, model: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The input and the output embedding's weight, where the config says that they are one."""
        return None

    def token_roles(self, tokenizer: Any, model: torch.nn.Module) -> dict[str, Any] | None:
        """Fields of `SpecialTokens`."""
        return None

    def whole_size(self, weight: torch.Tensor) -> int | None:
        """The number of values in a weight that this library has sharded."""
        return None

    def tokenizer_for(self, runs: Any, model: torch.nn.Module) -> Any:
        return None

    def why_not_to_replay(self, model: torch.nn.Module) -> str | None:
        return None

    def stored_rows(self, dataset: Any, rows: Sequence[int]) -> list[Any] | None:
        """Those rows, where reading them runs none of the user's code."""
        return None

    def gives_rows_as_stored(self, dataset: Any) -> bool | None:
        """False where a transform changes them as they are read."""
        return None

    def stream_split(self, dataset: Checkpoint | None) -> tuple[str, int] | None:
        """The function that has split a stream between the ranks, and into how many parts."""
        return None

    def checkpoint_in(self, folder: Path, steps_per_epoch: int | None) -> Any:
        """A `Checkpoint`, where this library's trainer saved the folder."""
        return None

    def driver_for(self, trainer: Any) -> Any:
        """The `Driver` class for another library's trainer, where this library extends it."""
        return None


loaded: list[Library] = []


def answers(question: str, *details: Any) -> Iterator[Any]:
    for library in loaded:
        if (answer := getattr(library, question)(*details)) is not None:
            yield answer


def ask(question: str, *details: Any) -> Any:
    return next(answers(question, *details), None)
