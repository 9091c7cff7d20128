"""Weights that a resume or a load did not restore. Nothing is kept from the run that wrote the checkpoint."""

from random import Random

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)

from trainwreck.detectors.causes.adapter import weights_not_loaded
from trainwreck.detectors.judge import judge
from trainwreck.recorder.integrations.transformers.loading import compared_with
from trainwreck.recorder.loading.loads import compare_names
from trainwreck.recorder.loading.restored import compare_values
from trainwreck.recorder.tensors.corners import corners_by_name
from trainwreck.run.measurements.weights import Load
from trainwreck.run.recording import read_recording
from watching import faults_of_the_recorder, on_ranks, watching, weights_of

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "pad_token_id": 0}
IDS = torch.randint(1, 40, (16, 8), generator=torch.Generator().manual_seed(0))


def built(kind, seed=0, **settings):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE, **HEADS, **settings))


def adapted(model=None, **settings):
    return get_peft_model(model or built("llama"), LoraConfig(target_modules=["q_proj"], **settings))


def with_a_scalar():
    model = built("llama")
    model.temperature = torch.nn.Parameter(torch.tensor(0.3))
    return model


def trainer(model, folder, kind=Trainer, **settings):
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    usual = {"max_steps": 3, "save_steps": 2, "learning_rate": 1e-2, "report_to": "none"}
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **(usual | settings))
    return kind(model, arguments, train_dataset=rows, eval_dataset=rows[:2])


def checkpoint_of(model, folder):
    with watching(None):
        trainer(model, folder).train()
    return folder / "checkpoint-2"


def watched(out):
    return watching(out, probes=False)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "recording"


def judged(out):
    (run,) = read_recording(out)
    assert not faults_of_the_recorder(run)
    return judge(run, detectors=[weights_not_loaded.check])


def error(out):
    (found,) = judged(out).findings
    assert found.severity == "error"
    return found


def passed_on_values(out, loader):
    loads = [load for load in read_recording(out)[0].events_of(Load) if load.loader == loader]
    return judged(out).passed and loads and all(load.values.compared for load in loads)


def truly_lost(model, folder):
    saved = weights_of(AutoModelForCausalLM.from_pretrained(folder))
    return [name for name, values in weights_of(model).items() if values != saved[name]]


class TestResuming:
    @pytest.mark.parametrize("kind", ["mixtral", "gpt_neox"])
    def test_renamed_weights_are_found_and_the_advice_restores_them(self, kind, out, tmp_path):
        checkpoint = checkpoint_of(built(kind), tmp_path)
        with watching(None):
            trainer(bare := built(kind), tmp_path)._load_from_checkpoint(checkpoint)
        if not (lost := truly_lost(bare, checkpoint)):
            pytest.skip("this release of transformers restores them")
        with watched(out):
            trainer(built(kind), tmp_path).train(str(checkpoint))
        found = error(out)
        assert found.family == "checkpoint"
        assert (found.step, found.evidence["lost"]) == (3, len(lost)) and found.evidence["in_model"] in lost
        with watched(tmp_path / "fixed"):
            trainer(AutoModelForCausalLM.from_pretrained(checkpoint), tmp_path).train(str(checkpoint))
        assert passed_on_values(tmp_path / "fixed", "resume")

    @pytest.mark.parametrize("steps_left", [1, 0])
    def test_a_trainer_that_loads_nothing(self, steps_left, out, tmp_path):
        class Forgetful(Trainer):
            def _load_from_checkpoint(self, *_):
                pass

        checkpoint_of(built("llama"), tmp_path)
        with watched(out):
            trainer(built("llama"), tmp_path, Forgetful, max_steps=3 + steps_left).train(
                resume_from_checkpoint=True
            )
        assert "although the file has that name" in error(out).message

    def test_a_trained_norm_that_the_adapters_checkpoint_lacks(self, out, tmp_path):
        def make():
            model = adapted()
            model.base_model.model.model.norm.requires_grad_(True)
            return model

        checkpoint = checkpoint_of(make(), tmp_path)
        with watched(out):
            trainer(make(), tmp_path).train(str(checkpoint))
        assert "modules_to_save" in error(out).fix

    HEALTHY = {  # noqa: RUF012
        "tied": lambda: built("llama", tie_word_embeddings=True),
        "a-scalar": with_a_scalar,
        "bf16": lambda: built("llama").bfloat16(),
        "lora": lambda: adapted(built("llama").bfloat16(), modules_to_save=["lm_head"], use_dora=True),
        "lora-on-experts": lambda: adapted(built("mixtral"), target_parameters=["experts.down_proj"]),
    }

    @pytest.mark.parametrize("make", HEALTHY.values(), ids=HEALTHY)
    def test_healthy(self, make, out, tmp_path):
        checkpoint = checkpoint_of(make(), tmp_path)
        with watched(out):
            trainer(make(), tmp_path).train(str(checkpoint))
        assert passed_on_values(out, "resume")

    def test_from_shards_into_another_dtype(self, out, tmp_path):
        checkpoint = checkpoint_of(built("llama"), tmp_path)
        saved = AutoModelForCausalLM.from_pretrained(checkpoint).double()
        (checkpoint / "model.safetensors").unlink()
        saved.save_pretrained(checkpoint, max_shard_size="20KB")
        with watched(out):
            trainer(built("llama").bfloat16(), tmp_path).train(str(checkpoint))
        assert passed_on_values(out, "resume")

    def test_a_pickle_is_not_checked(self, out, tmp_path):
        checkpoint = checkpoint_of(built("llama"), tmp_path)
        torch.save(load_file(checkpoint / "model.safetensors"), checkpoint / "pytorch_model.bin")
        (checkpoint / "model.safetensors").unlink()
        with watched(out):
            trainer(built("llama"), tmp_path).train(str(checkpoint))
        assert "safetensors" in judged(out).not_checked[weights_not_loaded.check.name]

    def test_two_ranks_pass_and_shards_are_unseen(self, out, tmp_path):
        checkpoint = checkpoint_of(built("llama"), tmp_path)

        def resume():
            trainer(built("llama"), tmp_path, ddp_backend="gloo").train(str(checkpoint))
            values = compared_with(checkpoint, fully_shard(built("llama")), "resume").values
            return values.unseen, values.different + values.renamed + values.absent

        assert on_ranks(resume, out, probes=False) == [(len(list(built("llama").parameters())), 0)] * 2
        assert passed_on_values(out, "resume")


@pytest.mark.parametrize(("kind", "best_is_last"), [("mixtral", False), ("mixtral", True), ("llama", False)])
def test_the_best_checkpoint(kind, best_is_last, out, tmp_path):
    choice = {"metric_for_best_model": "loss", "greater_is_better": not best_is_last}
    with watched(out):
        settings = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        made = trainer(built(kind), tmp_path, max_steps=4, **settings, **choice)
        made.train()
    assert made.state.best_model_checkpoint.endswith("4" if best_is_last else "2")
    if lost := truly_lost(made.model, made.state.best_model_checkpoint):
        assert error(out).evidence["lost"] == len(lost) and "best_model_checkpoint" in error(out).fix
    else:
        assert passed_on_values(out, "best-checkpoint")


@pytest.mark.parametrize("order", ["optimizer", "model optimizer", "optimizer model"])
def test_a_plain_loop_that_restores_its_optimizer(order, out, tmp_path):
    def job(checkpoint=None):
        model = built("llama")
        parts = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-2)}
        for name in order.split() if checkpoint else ():
            parts[name].load_state_dict(checkpoint[name])
        model(input_ids=IDS, labels=IDS).loss.backward()
        parts["optimizer"].step()
        return {name: part.state_dict() for name, part in parts.items()}

    torch.save(job(), tmp_path / "last.pt")
    with watched(out):
        job(torch.load(tmp_path / "last.pt"))
    assert judged(out).passed if "model" in order else "optimizer's state was restored" in error(out).message


class TestLoading:
    @pytest.mark.parametrize("kind", ["mixtral", "gpt_neox"])
    def test_what_save_pretrained_wrote_under_strict_false(self, kind, out, tmp_path):
        built(kind, seed=1).save_pretrained(tmp_path)
        with watched(out):
            (model := built(kind)).load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
        assert error(out).evidence["lost"] == len(truly_lost(model, tmp_path))

    @pytest.mark.parametrize("by", ["load", "copy"])
    def test_which_the_script_makes_up_for(self, by, out, tmp_path):
        built("gpt_neox", seed=1).save_pretrained(tmp_path)
        file = load_file(tmp_path / "model.safetensors")
        with watched(out):
            (model := built("gpt_neox")).load_state_dict(file, strict=False)
            if by == "load":
                model.lm_head.load_state_dict({"weight": file["embed_out.weight"]})
            else:
                model.lm_head.weight.data.copy_(file["embed_out.weight"])
                trainer(model, tmp_path, max_steps=1, save_strategy="no").train()
        assert judged(out).passed

    @pytest.mark.parametrize("classes", [3, 5])
    def test_a_new_head_is_no_alarm(self, classes, out):
        def net(head, width):
            return torch.nn.ModuleDict({"body": torch.nn.Linear(16, 16), head: torch.nn.Linear(16, width)})

        with watched(out):
            net("classifier", classes).load_state_dict(net("fc", 5).state_dict(), strict=False)
        assert [found.severity for found in judged(out).findings] == ["note"] * (classes == 5)

    def test_a_classifier_on_converted_experts(self, out, tmp_path):
        built("mixtral").save_pretrained(tmp_path)
        with watched(out):
            AutoModelForSequenceClassification.from_pretrained(tmp_path, dtype="bfloat16")
        assert passed_on_values(out, "pretrained")

    def test_a_model_that_initialises_what_it_has_loaded(self, out, tmp_path):
        class Custom(LlamaForCausalLM):
            def initialize_weights(self):
                self.lm_head.weight.data.normal_()

        built("llama").save_pretrained(tmp_path)
        with watched(out):
            Custom.from_pretrained(tmp_path)
        assert error(out).evidence["in_model"] == "lm_head.weight"

    def test_an_adapter_whose_loader_drops_a_tensor_in_silence(self, out, tmp_path):
        adapted(init_lora_weights=False).save_pretrained(tmp_path)
        base = built("llama", seed=1)

        def drop(module, state, *_):
            name = next(name for name in state if "lora_A" in name)
            state[name] = torch.rand_like(state[name])

        base.register_load_state_dict_pre_hook(drop)
        with watched(out):
            PeftModel.from_pretrained(base, tmp_path)
        assert error(out).evidence["lost"] == 1


@pytest.mark.parametrize("seed", range(30))
def test_values_are_found_in_any_layout_and_other_values_are_not(seed, tmp_path):
    random = Random(seed)
    torch.manual_seed(seed)
    pieces = [torch.randn(8, 40) for _ in range(random.randint(1, 5))]
    layouts = [
        pieces,
        [torch.stack(pieces)],
        [torch.cat(pieces)],
        [torch.stack(pieces, dim=1).flatten(0, 1)],
        [torch.stack(pieces).transpose(1, 2)],
        [piece.T for piece in pieces],
        [row for piece in pieces for row in piece],
    ]
    saved, held = random.sample(layouts, 2)
    dtypes = random.sample([torch.float32, random.choice([torch.bfloat16, torch.float16])], 2)
    file = corners_by_name({f"w{n}": tensor.to(dtypes[0]) for n, tensor in enumerate(saved)})
    for change in (0, 0.1):
        tensors = {f"p{n}": torch.nn.Parameter((one + change).to(dtypes[1])) for n, one in enumerate(held)}
        values = compare_values(
            compare_names("state_dict"), torch.nn.ParameterDict(tensors), file, lambda *_: True
        ).values
        assert (values.renamed, values.absent) == (len(held) * bool(change), 0)


def test_the_finding_names_the_load_that_failed_and_counts_its_buffers(out):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))

    with watched(out):
        wrapped = {f"module.{name}": one for name, one in make().state_dict().items()}
        make().load_state_dict(wrapped, strict=False)
        make().load_state_dict(make().state_dict())
    found = error(out)
    assert "strict=False" in found.location.text
    assert found.evidence["lost"] <= found.evidence["expected"] == len(wrapped)
