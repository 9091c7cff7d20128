"""The special tokens of a run, from its tokenizer and its model's configuration."""

import weakref
from typing import Any

import torch

from trainwreck.recorder.loop.run_state import RunState
from trainwreck.recorder.process import libraries
from trainwreck.run.records.batch import SpecialTokens

_PLACEHOLDERS = [
    f"{kind}_token_{end}" for kind in ("image", "video", "audio", "vision_start") for end in ("id", "index")
]
_of_runs = weakref.WeakKeyDictionary[RunState, SpecialTokens]()


def special_tokens_of(run: RunState, model: torch.nn.Module) -> SpecialTokens:
    """Looked up once in a run, since a tokenizer may have thousands."""
    return _of_runs.get(run) or _of_runs.setdefault(run, special_tokens(run.tokenizer, model))


def special_tokens(tokenizer: Any, model: torch.nn.Module) -> SpecialTokens:
    config = getattr(model, "config", None)
    bos, eos, pad, unknown, mask = (
        _one_id(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk", "mask")
    )
    stops = set()
    if eos is not None:
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        stops = {eos, *(configured if isinstance(configured, list | tuple) else [configured])} - {None}
    # GPT-NeoX's tokenizer, among others, has added tokens for runs of spaces.
    added = [
        number
        for number, token in getattr(tokenizer, "added_tokens_decoder", {}).items()
        if str(token).strip()
    ]
    reserved = {*added, *getattr(tokenizer, "all_special_ids", ())}
    reserved |= {_one_id(config, name) for name in _PLACEHOLDERS}
    return SpecialTokens(
        bos=_one_id(tokenizer, "cls_token_id") if bos is None else bos,
        eos=eos,
        pad=_one_id(config, "pad_token_id") if pad is None else pad,
        unknown=None if unknown in (bos, eos, pad) else unknown,
        mask=mask,
        stops=[token for token in stops if token is not None],
        reserved=sorted(reserved - {None}),
        decoder_start=_one_id(config, "decoder_start_token_id"),
        has_tokenizer=tokenizer is not None,
        adds_bos=_adds_bos(tokenizer),
        **libraries.ask("token_roles", tokenizer, model) or {},
    )


def decoded(tokenizer: Any, ids: list[int], skip_special: bool = False) -> str:
    """With the clean-up that its config may ask for, a BPE tokenizer would print a warning into the user's run."""
    return tokenizer.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)


def _one_id(owner: object, name: str) -> int | None:
    value = getattr(owner, name, None)
    return value if isinstance(value, int) else None


def _adds_bos(tokenizer: Any) -> bool:
    """Asks the backend, since calling the tokenizer would reset its padding and truncation."""
    bos = _one_id(tokenizer, "bos_token_id")
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return bos is not None and getattr(tokenizer, "add_bos_token", False) is True
    empty = backend.encode("")
    added = [token for token, real in zip(empty.ids, empty.attention_mask, strict=True) if real]
    return added[:1] == [bos] and (len(added) > 1 or bos != tokenizer.eos_token_id)


def template_repeats_bos(tokenizer: Any) -> bool:
    """Llama 2's chat template starts every turn with BOS, so there a second BOS starts no new row."""
    if not getattr(tokenizer, "chat_template", None) or not tokenizer.bos_token:
        return False
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False).count(tokenizer.bos_token) > 1
    except Exception:  # a template is the user's code, and may refuse these turns in any way
        return True
