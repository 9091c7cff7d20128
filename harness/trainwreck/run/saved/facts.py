"""What the files of a saved model say."""

import re
from dataclasses import dataclass, field

from trainwreck.run.records.base import Event, Public, SavedFile

EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|shared)\.weight$")
OUTPUT_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
END_OF_TURN = re.compile(r"im_end|\beot(_id)?\b|end_of_turn|^<\|end\|>$|^<turn\|>$", re.IGNORECASE)
SAFETENSORS = ".safetensors"
WEIGHT_SUFFIXES = (SAFETENSORS, ".bin", ".pt", ".pth", ".ckpt", ".distcp")


@dataclass(frozen=True)
class SavedTensor:
    name: Public[str]
    dtype: Public[str]
    shape: Public[tuple[int, ...]]
    # None where the values are no floating-point numbers, or are not all in the file.
    nan: bool | None = None
    infinite: bool | None = None
    zero: bool | None = None  # all of them
    checksum: int | None = None  # only of token embeddings and output heads
    one: bool | None = None  # all of them


@dataclass(frozen=True)
class BrokenFile:
    name: SavedFile[str]
    fault: Public[str]  # completes a sentence that begins with the name


@dataclass(frozen=True)
class SavedToken:
    id: int
    text: str
    special: bool
    in_template: bool
    ends_a_turn: bool = False  # by its spelling


@dataclass(frozen=True)
class SavedTokenizer:
    size: int  # its highest id, plus one
    added: list[SavedToken]
    roles: Public[dict[str, SavedToken]]  # by `eos_token`, `pad_token` and `bos_token`


class SavedModel(Event):
    """The only event of a Run that was read from a saved model."""

    tensors: list[SavedTensor] = field(default_factory=list)
    broken: list[BrokenFile] = field(default_factory=list)
    pickled: SavedFile[list[str]] = field(default_factory=list)  # files of weights that were not opened
    may_be_logs_alone: bool = False  # a config and logs, and no weights in it or in any checkpoint
    is_adapter: bool = False
    adapter_has_usual_start: bool = True  # and not that of PiSSA, LoftQ or the like
    is_transformers: bool = False  # it has a config.json with a model_type
    was_trained_here: bool = False  # a Trainer's own files lie beside it
    generates: bool = False
    vocab_size: int | None = None
    ties_embeddings: bool | None = None
    stop_ids: Public[list[int] | None] = None  # the generation config's, or else the config's
    tokenizer: SavedTokenizer | None = None
    unread_tokenizer: Public[str | None] = None  # why a tokenizer that is there was not read
