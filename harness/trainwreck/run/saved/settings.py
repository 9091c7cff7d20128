"""Reads the JSON files and the chat template beside a saved model."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from trainwreck.run.saved.facts import END_OF_TURN, BrokenFile, SavedToken, SavedTokenizer
from trainwreck.run.saved.tensors import TooLarge

MAX_JSON_BYTES = 40 * 2**20
_ROLES = ("eos_token", "pad_token", "bos_token")
M = TypeVar("M", bound=BaseModel)


class GenerationConfig(BaseModel):
    eos_token_id: int | list[int] | None = None


class Config(GenerationConfig):
    model_type: str | None = None
    architectures: list[str] | None = None
    vocab_size: Any = None
    tie_word_embeddings: bool | None = None
    text_config: GenerationConfig | None = None


class AdapterConfig(BaseModel):
    init: Any = Field(
        True, validation_alias=AliasChoices("init_lora_weights", "init_ia3_weights", "init_weights")
    )


class Index(BaseModel):
    weight_map: dict[str, str]


class _Token(BaseModel):
    content: str
    special: bool = False

    def saved(self, number: int, template: str) -> SavedToken:
        text = self.content
        return SavedToken(number, text, self.special, text in template, bool(END_OF_TURN.search(text)))


class _TokenizerConfig(BaseModel):
    eos_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    bos_token: str | _Token | None = None
    chat_template: Any = None
    added_tokens_decoder: dict[int, _Token] = {}


class Settings:
    """One folder's files. Those that cannot be read are listed in `broken`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.broken: list[BrokenFile] = []

    def read(self, name: str, shape: type[M]) -> M | None:
        document = self._document(name)
        try:
            return None if document is None else shape.model_validate(document)
        except ValidationError as error:
            field = error.errors()[0]["loc"][:1]
            self.broken.append(BrokenFile(name, f"has no valid {field[0]}" if field else "is no JSON object"))
            return None

    def _bytes(self, name: str) -> bytes | None:
        if not (path := self._folder / name).is_file():
            return None
        if path.stat().st_size > MAX_JSON_BYTES:
            raise TooLarge(f"{name} is over the limit of {MAX_JSON_BYTES // 2**20} MiB")
        return path.read_bytes()

    def _document(self, name: str) -> Any:
        if (content := self._bytes(name)) is None:
            return None
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            self.broken.append(BrokenFile(name, "is cut off, or is not JSON" if content else "is empty"))
            return None

    def tokenizer(self) -> SavedTokenizer | None:
        """From tokenizer.json. Without that, from vocab.json or only the added tokens."""
        config = self.read("tokenizer_config.json", _TokenizerConfig) or _TokenizerConfig()
        added = dict(config.added_tokens_decoder)
        try:
            whole = self._document("tokenizer.json")
            entries = whole["model"]["vocab"] if whole else self._document("vocab.json") or {}
            listed = (whole and whole.get("added_tokens")) or ()
            added |= {int(one["id"]): _Token.model_validate(one) for one in listed}
            if not isinstance(entries, dict):  # a unigram model lists pairs of a token and its score
                entries = {one[0]: number for number, one in enumerate(entries)}
            ids = {text: number for text, number in entries.items() if isinstance(number, int)}
        except (KeyError, TypeError, ValueError, AttributeError, IndexError):
            self.broken.append(BrokenFile("tokenizer.json", "holds no vocabulary"))
            return None
        ids |= {token.content: number for number, token in added.items()}
        template = (self._bytes("chat_template.jinja") or b"").decode(errors="replace")
        template = template or json.dumps(config.chat_template or "", ensure_ascii=False)
        named = {role: getattr(one, "content", one) for role in _ROLES if (one := getattr(config, role))}
        roles = {
            role: SavedToken(ids[text], text, True, text in template or role in template)
            for role, text in named.items()
            if text in ids
        }
        tokens = [one.saved(number, template) for number, one in added.items()]
        return SavedTokenizer(max(ids.values()) + 1, tokens, roles) if ids else None
