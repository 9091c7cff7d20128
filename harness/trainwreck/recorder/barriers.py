"""Under `check`, stops a script as soon as it is about to save what it has trained."""

import io
from collections.abc import Callable
from types import ModuleType
from typing import Any

from trainwreck.recorder.patching import around
from trainwreck.recorder.recorder import Recorder

SAVERS = {
    "torch": ["save"],
    "torch.distributed.checkpoint": ["save", "async_save"],
    "safetensors.torch": ["save_file", "save_model"],
    "transformers.modeling_utils": ["PreTrainedModel.save_pretrained"],
    "transformers.tokenization_utils_base": ["PreTrainedTokenizerBase.save_pretrained"],
    "transformers.trainer": ["Trainer.save_model", "Trainer._save_checkpoint"],
    "transformers.trainer_callback": ["TrainerState.save_to_json"],
    "trl.trainer.sft_trainer": ["SFTTrainer._save_checkpoint"],  # trl writes a model card first
    "trl.trainer.dpo_trainer": ["DPOTrainer._save_checkpoint"],
    "trl.trainer.grpo_trainer": ["GRPOTrainer._save_checkpoint"],
    "peft.peft_model": ["PeftModel.save_pretrained"],
    "accelerate.accelerator": ["Accelerator.save_state", "Accelerator.save_model"],
    "deepspeed.runtime.engine": ["DeepSpeedEngine.save_checkpoint", "DeepSpeedEngine.save_16bit_model"],
}


def bar_saves(module: ModuleType) -> None:
    for path in SAVERS[module.__name__]:
        owner_name, _, name = path.rpartition(".")
        owner = getattr(module, owner_name) if owner_name else module
        if hasattr(owner, name):
            around(owner, name, _stop_first)


def _stop_first(recorder: Recorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # torch also pickles a tensor, for another rank or process, by saving it into a buffer.
    in_memory = any(isinstance(argument, io.BytesIO) for argument in args)
    if recorder.last_trained() is not None and not in_memory:
        recorder.stop()
    return original(*args, **kwargs)
