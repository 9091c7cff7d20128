"""Which tokenizer a script uses, whether it is the model's own, and the tokens that it ends a text with."""

import gc
import re
import sys
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

import torch

from trainwreck.recorder.integrations.transformers.stored import stored_json
from trainwreck.recorder.loading.origins import origins
from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.process.patching import Arguments, Listening
from trainwreck.recorder.process.recorder import Recorder
from trainwreck.run.measurements.targets import ForeignTokenizer

_MARKER = re.compile(r"<\|.+\|>|<end_of_\w+>")  # some tokenizers do not call their turn markers special
_REPLY = "Reply."

_turn_ends = WeakKeyDictionary[Any, tuple[Any, int | None]]()
# By the runs of a recorder, since one that is made between two watches is heard by neither.
_recent = WeakKeyDictionary[Any, deque[Any]]()


def created(recorder: Recorder, call: Arguments) -> Listening:
    yield
    _recent.setdefault(recorder.runs, deque(maxlen=3)).append(call.args[0])


def vocab_size(model: torch.nn.Module | None) -> int | None:
    config = getattr(model, "config", None)
    size = getattr(getattr(config, "text_config", None) or config, "vocab_size", None)
    return size if isinstance(size, int) else None


def tokenizer_for(runs: Any, model: torch.nn.Module) -> Any:
    """The tokenizer that fills the model's vocabulary best, and the newest of equals."""
    newest_first = known_tokenizers(runs)[::-1]
    if size := vocab_size(model):
        return max((one for one in newest_first if len(one) <= size), key=len, default=None)
    # A model of the user's own is often sized by `vocab_size`, which leaves out the added tokens.
    tables = torch.nn.Embedding, torch.nn.EmbeddingBag
    sizes = [part.num_embeddings for part in model.modules() if isinstance(part, tables)]
    return next((one for one in newest_first if not sizes or one.vocab_size <= max(sizes)), None)


def known_tokenizers(runs: Any) -> list[Any]:
    """The newest comes last."""
    return list(_recent.get(runs, ())) or _already_alive()


def _already_alive() -> list[Any]:
    module = sys.modules.get("transformers.tokenization_utils_base")
    classes = [module.PreTrainedTokenizerBase] if module else []
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return [found for found in gc.get_referrers(*classes) if type(found) in classes] if classes else []


def foreign_tokenizer(run: RunState) -> ForeignTokenizer | None:
    """Compares a tokenizer that came from another checkpoint with the one that the model was pretrained with."""
    # In a plain loop the recorder picks the tokenizer that fits best, and may pick one that is not used.
    tokenizer = run.driver.tokenizer()
    loaded = [part for part in run.trained_submodules() if part in origins and origins[part].vocabulary]
    name = getattr(loaded[0], "name_or_path", None) if len(loaded) == 1 else None
    if not name or getattr(tokenizer, "name_or_path", None) in (None, "", name):
        return None
    embeddings, saved = origins[loaded[0]].vocabulary or 0, stored_json(name, "tokenizer.json")
    return ForeignTokenizer(
        tokens=len(tokenizer), embeddings=embeddings, agreement=_agreement(tokenizer, saved)
    )


def _agreement(tokenizer: Any, saved: Any) -> float | None:
    own = saved.get("model", {}).get("vocab") if isinstance(saved, dict) else None
    if not own:
        return None
    # A Unigram model lists its tokens with their scores.
    pairs = own.items() if isinstance(own, dict) else [(token, id_) for id_, (token, _) in enumerate(own)]
    vocabulary = tokenizer.get_vocab()
    return sum(vocabulary.get(token) == id_ for token, id_ in pairs) / min(len(own), len(vocabulary))


def as_ids(value: Any) -> list[int]:
    """`eos_token_id` may be None, an id, a list or a tensor."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [int(one) for one in (value if isinstance(value, list | tuple) else [value]) if one is not None]


def stop_ids(model: torch.nn.Module) -> list[int]:
    return as_ids(getattr(getattr(model, "generation_config", None), "eos_token_id", None))


def possible_terminators(tokenizer: Any) -> dict[int, str]:
    """The special tokens that have no other job. They are the tokenizer's settings, and no part of the data."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    others = {getattr(tokenizer, f"{role}_token_id", None) for role in ("pad", "bos", "unk", "mask")}
    others.discard(tokenizer.eos_token_id)
    return {
        number: token.content
        for number, token in added.items()
        if number not in others and (token.special or _MARKER.fullmatch(token.content))
    }


def end_of_turn(tokenizer: Any) -> int | None:
    """The token that the chat template puts after a reply."""
    template = getattr(tokenizer, "chat_template", None)
    if not template:
        return None
    if _turn_ends.get(tokenizer, (None,))[0] != template:
        _turn_ends[tokenizer] = template, _render_end_of_turn(tokenizer)
    return _turn_ends[tokenizer][1]


def _render_end_of_turn(tokenizer: Any) -> int | None:
    chat = [{"role": "user", "content": "Question?"}, {"role": "assistant", "content": _REPLY}]
    try:
        after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(_REPLY)[2].lstrip()
    except Exception:  # a template is the user's own program, and may want other roles or typed content
        return None
    fitting = {n: text for n, text in possible_terminators(tokenizer).items() if after.startswith(text)}
    return max(fitting, key=lambda number: len(fitting[number]), default=None)
