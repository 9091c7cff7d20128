"""Everything of another library's that the recorder replaces, or reads although it is private.

tests/recorder/integrations/test_inventory.py holds this list against the installed libraries and our own source.
Every watched process imports this file, so it imports nothing heavy.
"""

import pkgutil
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Patch:
    module: str  # it is applied once the script has imported this
    target: str  # `function` or `Class.method`; `old|new` where releases differ
    listener: str  # a name for `resolve`
    part: str  # of the recorder, which is blind without it
    arguments: tuple[str, ...] = ()  # that the listener reads by name
    never_compiled: bool = False  # it is heard inside torch.compile too, at the price of a graph break
    takes_the_owner: bool = False  # the listener installs something itself, and is called once
    overridden: bool = False  # subclasses replace it, and need not call it
    place: str = ""  # the role under which the calling line of the user's code is remembered


def resolve(name: str) -> Any:
    """`module:name`, from this package unless it begins with `trainwreck.`."""
    return pkgutil.resolve_name(name if name.startswith("trainwreck.") else f"{__package__}.{name}")


# The package that a script imports, and the Library that answers the core's questions about it.
LIBRARIES = {
    "transformers": "transformers.library:Transformers",
    "trl": "trl.library:Trl",
    "peft": "peft.adapters:Peft",
    "datasets.arrow_dataset": "datasets:Datasets",  # many a project has a `datasets` of its own
    "deepspeed": "deepspeed:DeepSpeed",
    "diffusers": "diffusers:Diffusers",
    "lightning": "lightning:Lightning",
    "pytorch_lightning": "lightning:Lightning",
    "lightning_fabric": "lightning:Lightning",
}

_MODULE, _OPTIMIZER = "torch.nn.modules.module", "torch.optim.optimizer"
_LOADER, _SCHEDULER = "torch.utils.data.dataloader", "torch.optim.lr_scheduler"
_MODELS, _TRAINER = "transformers.modeling_utils", "transformers.trainer"
_TOKENIZERS = "transformers.tokenization_utils_base"
_ONLY_THE_PLACE = "pytorch.steps:passed_over"

# fmt: off
PATCHES = [
    Patch(_MODULE, "register_module_forward_pre_hook", "pytorch.forward:install", "batches", takes_the_owner=True),
    Patch(_MODULE, "Module.compile", "pytorch.forward:compiled_in_place", "batches"),
    Patch("torch.autograd", "backward", "pytorch.steps:backward", "steps", ("tensors",), never_compiled=True),
    Patch("torch.autograd", "grad", "pytorch.steps:grad", "steps",
          ("outputs", "inputs", "retain_graph", "create_graph")),
    Patch("torch.autograd.graph", "saved_tensors_hooks.__enter__", "pytorch.steps:follow_saving_hooks", "sample-loss",
          takes_the_owner=True),
    Patch("torch.amp", "GradScaler.scale", "pytorch.steps:scale", "steps", never_compiled=True, overridden=True),
    Patch("torch.amp", "GradScaler.step", "pytorch.steps:scaler_step", "steps", ("optimizer",), never_compiled=True),
    Patch(_OPTIMIZER, "Optimizer.__init__", "pytorch.steps:optimizer_created", "steps",
          place="optimizer"),
    Patch(_OPTIMIZER, "register_optimizer_step_pre_hook", "pytorch.steps:install", "steps", takes_the_owner=True),
    # Every `load_state_dict` ends in this, also one that leaves the base class's out, as that of bitsandbytes does.
    Patch(_OPTIMIZER, "Optimizer.__setstate__", "pytorch.state_dicts:optimizer_restored", "checkpoints"),
    Patch(_SCHEDULER, "LRScheduler.__init__", "pytorch.steps:scheduler_created", "checkpoints",
          place="scheduler"),
    Patch(_SCHEDULER, "LRScheduler.step", "pytorch.steps:scheduler_stepped", "schedule"),
    Patch("torch.serialization", "load", "pytorch.state_dicts:file_loaded", "checkpoints"),
    Patch("torch", "load", "pytorch.steps:share_serialization", "checkpoints", takes_the_owner=True),
    Patch("torch.serialization", "save", "pytorch.state_dicts:file_saved", "moments", ("obj",)),
    Patch("torch", "save", "pytorch.steps:share_serialization", "moments", takes_the_owner=True),
    Patch(_MODULE, "Module.state_dict", "pytorch.state_dicts:taken", "loads"),
    Patch(_MODULE, "Module.load_state_dict", "pytorch.state_dicts:loaded", "loads", ("state_dict", "assign"),
          place="load"),
    Patch(_OPTIMIZER, "Optimizer.zero_grad", "pytorch.steps:zeroed", "calls"),
    Patch(_MODULE, "Module.zero_grad", "pytorch.steps:zeroed", "calls"),
    Patch("torch.nn.utils.clip_grad", "clip_grad_norm_", "pytorch.steps:clipped", "clipping", ("max_norm",)),
    Patch("torch.nn.utils", "clip_grad_norm_", "pytorch.steps:share_clip", "clipping", takes_the_owner=True),
    Patch("accelerate.accelerator", "Accelerator.clip_grad_norm_", "pytorch.steps:norms_taken", "clipping"),
    Patch("accelerate.accelerator", "Accelerator.clip_grad_norm_", "pytorch.steps:clipped", "clipping", ("max_norm",)),
    Patch("torch.utils.data.sampler", "BatchSampler.__init__", _ONLY_THE_PLACE, "places", place="loader"),
    Patch("warnings", "warn", "library_warnings:hear_warnings", "warnings", takes_the_owner=True),
    Patch("sys", "addaudithook", "data_files:install", "data-files", takes_the_owner=True),
    Patch("datasets.builder", "DatasetBuilder.__init__", "data_files:built", "data-files"),
    Patch("datasets.arrow_dataset", "Dataset.load_from_disk", "data_files:loaded_from_disk", "data-files"),
    Patch("logging", "Logger.warning", "library_warnings:hear_loggers", "warnings", takes_the_owner=True),
    Patch(_LOADER, "_BaseDataLoaderIter._next_index", "pytorch.loaders:next_index", "rows"),
    Patch(_LOADER, "_BaseDataLoaderIter.__next__", "pytorch.loaders:next_batch", "rows"),
    Patch("torch.utils.data._utils.worker", "_worker_loop", "pytorch.loaders:worker_began", "rows"),

    Patch(_TRAINER, "Trainer.train", "transformers.trainer:train", "steps", ("resume_from_checkpoint",)),
    Patch(_TRAINER, "CallbackHandler.__init__", _ONLY_THE_PLACE, "places", place="trainer"),
    Patch("transformers.training_args", "TrainingArguments.__post_init__", _ONLY_THE_PLACE, "places",
          place="arguments"),
    Patch(_TRAINER, "CallbackHandler.call_event", "transformers.trainer:event", "steps", ("event", "args", "state")),
    Patch(_TRAINER, "Trainer.train", "transformers.trainer:record_when_watched", "steps", takes_the_owner=True),
    Patch(_TRAINER, "Trainer.save_model", "transformers.trainer:record_when_watched", "saves", takes_the_owner=True),
    Patch(_TOKENIZERS, "PreTrainedTokenizerBase.__init__", "transformers.tokenizers:created", "text",
          place="tokenizer"),
    Patch(_MODELS, "PreTrainedModel._load_pretrained_model", "transformers.loading:reading", "loads", ("model",)),
    Patch(_MODELS, "PreTrainedModel._finalize_model_loading|_load_pretrained_model", "transformers.loading:pretrained",
          "loads", ("model",),
          place="model"),
    Patch(_MODELS, "PreTrainedModel.post_init", "transformers.loading:built", "random-start", place="built"),
    Patch(_MODELS, "PreTrainedModel.load_adapter", "peft.loading:adapter_loaded", "loads",
          ("model_id|peft_model_id", "adapter_name"),
          place="load"),
    Patch(_MODELS, "PreTrainedModel.save_pretrained", "transformers.saves:saved", "saves", ("save_directory",),
          place="save"),
    Patch("transformers.generation.utils", "GenerationMixin.generate", "transformers.generation:generate",
          "generation",
          place="generate"),

    # On every subclass that has `_prepare_dataset`, so that copies of trl's trainers are heard too.
    Patch(_TRAINER, "Trainer.__init_subclass__", "trl.source:follow_subclasses", "rows", takes_the_owner=True),
    Patch("datasets.arrow_dataset", "Dataset.map", "trl.source:mapped", "rows"),
    Patch("datasets.arrow_dataset", "Dataset.map", "datasets:mapped", "maps",
          ("function", "batched", "batch_size", "input_columns", "num_proc")),
    Patch("datasets.arrow_dataset", "Dataset.filter", "datasets:filtered", "maps", ("function", "num_proc")),
    Patch("datasets.arrow_dataset", "Dataset._map_single", "stages:shard_is_mapped", "maps"),
    Patch(_TOKENIZERS, "PreTrainedTokenizerBase.__call__", "transformers.dropped_text:tokenized", "dropped-text"),
    Patch(_TOKENIZERS, "PreTrainedTokenizerBase.apply_chat_template", "transformers.dropped_text:rendered",
          "dropped-text", ("conversation",)),

    Patch("peft.tuners.lora.config", "LoraConfig.__post_init__", _ONLY_THE_PLACE, "places", place="adapter"),
    Patch("peft.peft_model", "PeftModel.load_adapter", "peft.loading:adapter_loaded", "loads",
          ("model_id", "adapter_name", "is_trainable"),
          place="load"),
    Patch("transformers.generation.utils", "GenerationMixin.generate", "peft.loading:before_generating", "loads"),
    Patch("peft.peft_model", "PeftModel.save_pretrained", "transformers.saves:saved", "saves", ("save_directory",),
          place="save"),
    Patch("peft.tuners.lora.model", "LoraModel.merge_and_unload", "peft.merges:merge", "merges",
          place="merge"),

    Patch("deepspeed.runtime.engine", "DeepSpeedEngine.backward", "deepspeed:backward", "steps"),
    Patch("deepspeed.runtime.engine", "DeepSpeedEngine.step", "deepspeed:step", "steps"),

    *(patch for kind in ("DDPM", "DDIM") for patch in (
        Patch(f"diffusers.schedulers.scheduling_{kind.lower()}", f"{kind}Scheduler.add_noise", "diffusers:noised",
              "diffusion-target", ("original_samples", "noise")),
        Patch(f"diffusers.schedulers.scheduling_{kind.lower()}", f"{kind}Scheduler.get_velocity", "diffusers:velocity",
              "diffusion-target"),
    )),
    *(patch for home in ("lightning.pytorch", "pytorch_lightning") for patch in (
        Patch(f"{home}.loops.fit_loop", "_FitLoop.run", "lightning:fit", "steps"),
        Patch(f"{home}.loops.evaluation_loop", "_EvaluationLoop.run", "lightning:evaluated", "log"),
        Patch(f"{home}.tuner.lr_finder", "_lr_find", "lightning:tuning", "steps"),
        Patch(f"{home}.tuner.batch_size_scaling", "_scale_batch_size", "lightning:tuning", "steps"),
    )),
]
PREPARATION = Patch("trl.trainer.sft_trainer", "SFTTrainer._prepare_dataset", "trl.source:prepare", "rows",
                    ("dataset",))
SCORING = Patch("trl.trainer.grpo_trainer", "GRPOTrainer._generate_and_score_completions", "trl.rewards:scored",
                "rewards")
# On the class that defines it, which releases keep in different modules, once a slow tokenizer truncates.
SLOW_ROW = Patch("transformers", "PreTrainedTokenizer.prepare_for_model", "transformers.dropped_text:prepared",
                 "dropped-text", ("ids", "pair_ids", "add_special_tokens", "truncation", "max_length"))

# Only from the forward call to the backward pass of a sampled step. The graph keeps no trace of a constant's value.
ADDITIONS = [Patch("torch", f"Tensor.{name}", "trainwreck.recorder.records.graph.constants:Additions", "loss-terms",
                   takes_the_owner=True) for name in ("__add__", "__radd__", "__iadd__")]
# Only while a Trainer clips its gradients.
NORMS = Patch("torch.linalg", "vector_norm", "trainwreck.recorder.loop.clipping_norms:ClippingNorms", "clipping",
              takes_the_owner=True)


def _for_why(module: str, target: str, installer: str) -> Patch:
    return Patch(module, target, f"trainwreck.why.patches.{installer}", "conditions", takes_the_owner=True)


# Only under `why`: these in each of its runs, and those below in the run that tries their change.
MEASURING = [
    _for_why("torch.amp", "autocast.__enter__", "precision:hear_autocast"),
    _for_why(_OPTIMIZER, "register_optimizer_step_pre_hook", "rate:install"),
    _for_why("torch.nn.utils.clip_grad", "_clip_grads_with_norm_", "clipping:by_norm"),
    _for_why("torch.nn.utils.clip_grad", "clip_grad_value_", "clipping:by_value"),
    _for_why(_LOADER, "_BaseDataLoaderIter._next_index", "order:hear_indices"),
    _for_why("torch.utils.checkpoint", "checkpoint", "checkpointing:checkpoint"),
]
CHANGES = {
    "float32": [
        _for_why("torch.amp", "autocast.__init__", "precision:disabled"),
        _for_why("torch.amp", "GradScaler.__init__", "precision:disabled"),
        _for_why("torch", "set_default_dtype", "precision:with_wide_arguments"),
        _for_why("torch", "Tensor.to", "precision:cast"),
        _for_why("torch", "Tensor.type", "precision:cast"),
        _for_why("torch", "Tensor.half", "precision:to_float"),
        _for_why("torch", "Tensor.bfloat16", "precision:to_float"),
        _for_why(_MODULE, "Module._call_impl", "precision:with_wide_arguments"),
        _for_why(_MODULE, "register_module_parameter_registration_hook", "precision:widen_new_weights"),
    ],
    "shuffled": [
        _for_why(_LOADER, "_BaseDataLoaderIter.__init__", "order:shuffle_indices"),
        _for_why(_LOADER, "_BaseDataLoaderIter._reset", "order:shuffle_indices"),
        _for_why("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.__init__", "order:shuffle_stream"),
    ],
    "eager": [
        _for_why(_MODELS, "PreTrainedModel.__init__", "attention:eager_model"),
        _for_why("torch.backends.cuda", "enable_flash_sdp", "attention:math_kernel_only"),
    ],
}
# fmt: on

# Private attributes, and public ones that are read with a default, by the class or module that must have them.
ATTRIBUTES = {
    "torch": "_C _disable_dynamo _foreach_norm _ops",
    "torch._C": """
        _are_functorch_transforms_active _autograd _current_graph_task_id _get_tracing_state _has_storage
        _is_fwd_grad_enabled _len_torch_dispatch_stack
    """,
    "torch._C._autograd:SavedTensor": "unpack_hook",
    "torch:_C._functions.AccumulateGrad": "variable",
    "torch:_C._functions.NllLossBackward0": "_saved_ignore_index _saved_reduction",
    "torch:_C._functions.CtcLossBackward0": "_saved_blank _saved_target_lengths",
    "torch:_C._functions.PowBackward0": "_saved_exponent",
    "torch:ops.aten": "_to_copy",
    "torch._dynamo.eval_frame": "_torchdynamo_orig_callable",
    "torch._ops:OpOverload": "_schema overloadpacket",
    "torch:Tensor": """
        _backward_hooks _make_subclass _post_accumulate_grad_hooks _version dtype grad grad_fn nbytes requires_grad
        tolist
    """,
    "torch.nn.utils.parametrize": "_cache_enabled",
    "bitsandbytes.nn:Params4bit": "quant_state",
    "torch:UntypedStorage": "_cdata",
    "torch.amp:autocast": "_enabled",
    "torch.amp:GradScaler": "_enabled _per_optimizer_states _scale",
    "torch.autograd": "_get_sequence_nr",
    "torch.autograd.graph:Node": "_input_metadata _sequence_nr",
    "torch.backends:cudnn": "conv",
    "torch.distributed.distributed_c10d": "_get_default_store _world",
    "torch.distributed:ProcessGroup": "_get_sequence_number_for_group",
    "torch.distributed.fsdp:FSDPModule": "reshard",
    "torch.distributed.fsdp:FullyShardedDataParallel": "sharding_strategy",
    "torch.distributed.fsdp._common_utils": "_fsdp_flattened",
    "torch.distributed.tensor:DTensor": "placements to_local",
    "torch.jit": "_builtins",
    "torch.jit._builtins": "_register_builtin",
    "torch:_C._functions.LogSoftmaxBackward0": "_saved_dim",
    "torch.nn:LSTM": "batch_first",
    "torch.utils.data:BatchSampler": "sampler",
    "torch.utils.data:DistributedSampler": "epoch shuffle",
    "torch.nn.modules.dropout": "_DropoutNd",
    _MODULE: "_global_forward_pre_hooks",
    "torch.nn.modules.batchnorm": "_BatchNorm track_running_stats",
    "torch.nn:Module": "_buffers _compiled_call_impl _metadata _modules _parameters training",
    "torch.optim.lr_scheduler": "last_epoch lr_lambdas optimizer",
    "torch.optim:Optimizer": "param_groups state",
    "torch.utils.data.dataloader": """
        _collate_fn _dataset _dataset_fetcher _in_order _index_sampler _num_workers _rcvd_idx _sampler_iter _send_idx
        collate_fn
    """,
    "transformers:PreTrainedModel": """
        _hf_peft_config_loaded base_model can_generate config generation_config get_input_embeddings
        get_output_embeddings name_or_path
    """,
    "transformers:PretrainedConfig": """
        _attn_implementation is_encoder_decoder model_type text_config vocab_size
    """,
    "transformers:PreTrainedTokenizerFast": "add_bos_token added_tokens_decoder backend_tokenizer get_vocab",
    "transformers:PreTrainedTokenizerBase": "all_special_ids chat_template eos_token is_fast tokenize",
    "transformers:BatchEncoding": "encodings",
    "transformers:BertConfig": "id2label is_decoder tie_word_embeddings",
    "transformers:WhisperConfig": "decoder_start_token_id",
    "transformers:GenerationConfig": "eos_token_id",
    "transformers:Trainer": "data_collator",
    "transformers:DataCollatorForSeq2Seq": "tokenizer",
    "transformers.generation.utils": "sequences",
    "transformers.modeling_utils": "missing_keys unexpected_keys",
    "transformers.trainer_callback:CallbackHandler": "model processing_class train_dataloader",
    "datasets:Dataset": "_indices column_names select",
    "datasets:IterableDataset": "_distributed",
    "peft:PeftModel": "active_peft_config get_base_model peft_config",
    "peft:PromptTuningConfig": "num_virtual_tokens peft_type",
    "peft:LoraConfig": "bias inference_mode target_modules target_parameters",
    "peft.tuners.lora.layer": "lora_variant parameter_name use_dora weight",
    "trl:SFTTrainer": "_metrics _prepare_dataset",
    "trl:SFTConfig": """
        completion_only_loss dataset_text_field packing packing_strategy shuffle_dataset truncation_mode
    """,
    "trl:DPOConfig": "beta precompute_ref_log_probs",
    "trl:KTOConfig": "desirable_weight",
    "trl:GRPOTrainer": "_logs reward_funcs",
    "trl:GRPOConfig": "num_generations",
    "trl:RewardConfig": "center_rewards_coefficient",
    "trl.experimental.gkd:GKDTrainer": "teacher_model",
    "deepspeed.runtime.zero.partition_parameters": "ds_numel",
    "lightning:LightningModule": "trainer training_step",
    "lightning:Trainer": "lightning_module",
    "lightning.fabric.wrappers": "_forward_module",
}
# Read for the sake of a release or a library that the tests do not install.
UNTESTED_ATTRIBUTES = {
    "_stored_metrics": "the DPOTrainer of older trl releases",
    "prompt_sample_size": "the BCOConfig of older trl releases",
    "AcceleratorError": "torch 2.8 and later, though older ones are supported too",
    "main_grad": "Megatron",
}
