"""What transformers' conventions say of a model."""

import json
import sys
from pathlib import Path
from typing import Any, ClassVar

import torch

from trainwreck.recorder.integrations.transformers.loading import random_start
from trainwreck.recorder.integrations.transformers.setup import TransformersSetup
from trainwreck.recorder.integrations.transformers.tokenizers import (
    foreign_tokenizer,
    possible_terminators,
    stop_ids,
    tokenizer_for,
    vocab_size,
)
from trainwreck.recorder.loop.trained_model import is_sharded, plain_name
from trainwreck.recorder.process.libraries import Library, Traits
from trainwreck.run.measurements.weights import Checkpoint
from trainwreck.run.records.batch import SpecialToken
from trainwreck.run.records.settings import OutputHead

MAX_STATE_BYTES = 2**26
_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
_HEAD_ROWS = 256


class Transformers(Library):
    observers = (TransformersSetup,)
    at_start: ClassVar = {"random-start": random_start, "foreign-tokenizer": foreign_tokenizer}

    def traits(self, model: torch.nn.Module) -> Traits | None:
        config = getattr(model, "config", None)
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        encoder_decoder = bool(getattr(config, "is_encoder_decoder", False))
        # transformers 4 says that BERT's masked model can generate.
        masked = any(kind.__name__.endswith("ForMaskedLM") for kind in type(inner).__mro__)
        generates = getattr(inner, "can_generate", lambda: False)()
        auto = sys.modules.get("transformers.models.auto.modeling_auto")
        encoders = auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES if auto else ()
        is_encoder = getattr(config, "model_type", None) in encoders
        return Traits(
            follows_conventions=hasattr(model, "can_generate"),
            causal=generates and not masked and not encoder_decoder,
            encoder_decoder=encoder_decoder,
            reads_both_ways=encoder_decoder or (is_encoder and not getattr(config, "is_decoder", False)),
            virtual_tokens=0 if encoder_decoder else _virtual_tokens(model),
        )

    def model_settings(self, model: torch.nn.Module) -> dict[str, Any]:
        attention = _attention(model)
        settings: dict[str, Any] = {"attention": attention} if attention in _ATTENTION else {}
        settings["pretrained"] = bool(getattr(model, "name_or_path", None))
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        # A classifier has a vocabulary too, but does not predict it.
        if head is not None and vocab_size(model):
            settings |= {"vocab_size": vocab_size(model), "output_head": _output_head(model, head)}
        return settings

    def tied_embeddings(self, model: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor] | None:
        if not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
            return None
        first, second = (getattr(layer, "weight", None) for layer in embedding_layers(model))
        return None if first is None or second is None else (first, second)

    def token_roles(self, tokenizer: Any, model: torch.nn.Module) -> dict[str, Any]:
        names = getattr(getattr(model, "config", None), "id2label", None)
        tags = {int(tag): str(name) for tag, name in names.items()} if isinstance(names, dict) else {}
        inside = {name[2:] for name in tags.values() if name.startswith("I-")}
        terminators = {} if tokenizer is None else possible_terminators(tokenizer)
        beginnings = [tag for tag, name in tags.items() if name[:2] == "B-" and name[2:] in inside]
        return {
            "entity_beginnings": beginnings,
            "terminators": [SpecialToken(id=number, text=text) for number, text in terminators.items()],
            "generation_stops": stop_ids(model),
        }

    def why_not_to_replay(self, model: torch.nn.Module) -> str | None:
        if _attention(model) == "flex_attention":
            return "the model uses flex attention, which needs far more memory when it is not compiled"
        return None

    def tokenizer_for(self, runs: Any, model: torch.nn.Module) -> Any:
        return tokenizer_for(runs, model)

    def checkpoint_in(self, folder: Path, steps_per_epoch: int | None) -> Checkpoint | None:
        file = folder / "trainer_state.json"
        try:
            if file.stat().st_size > MAX_STATE_BYTES:
                return None
            state = json.loads(file.read_bytes())
            step, max_steps, epoch = int(state["global_step"]), int(state["max_steps"]), float(state["epoch"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        same = bool(steps_per_epoch and epoch and abs(step / epoch - steps_per_epoch) < 1)
        return Checkpoint(step=step, max_steps=max_steps, same_epoch_length=same)


def embedding_layers(model: torch.nn.Module) -> tuple[torch.nn.Module | None, torch.nn.Module | None]:
    try:
        return model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None, None


def _attention(model: torch.nn.Module) -> str | None:
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


@torch.no_grad()
def _output_head(model: torch.nn.Module, head: torch.nn.Module) -> OutputHead | None:
    weight = getattr(head, "weight", None)
    if weight is None or is_sharded(weight) or weight.is_meta or not weight.is_floating_point():
        return None
    names = [
        plain_name(name) for name, one in model.named_parameters(remove_duplicate=False) if one is weight
    ]
    rows = weight[:: len(weight) // _HEAD_ROWS + 1].float()
    return OutputHead(names=names, row_norm=rows.norm(dim=-1).median().item(), width=weight.shape[-1])


def _virtual_tokens(model: torch.nn.Module) -> int:
    """Prefix tuning puts its own in the cache, and not among the positions."""
    config = getattr(model, "active_peft_config", None)
    is_in_the_cache = getattr(config, "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE")
    return 0 if is_in_the_cache else getattr(config, "num_virtual_tokens", None) or 0
