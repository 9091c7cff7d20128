"""What a run restores from a checkpoint, and which checkpoint it keeps as the best."""

import pytest
import torch
from transformers import GPT2LMHeadModel, Trainer, TrainingArguments, get_linear_schedule_with_warmup

from detectors.causes.around_training.conftest import gpt2, loop, texts
from watching import watching

pytestmark = pytest.mark.filterwarnings("ignore")


def trainer(model, folder, rows=16, **settings):
    data = [{"input_ids": ids, "labels": ids} for ids in texts(rows)]
    usual = {"max_steps": 4, "per_device_train_batch_size": 2, "save_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **(usual | settings))
    return Trainer(model, arguments, train_dataset=data)


class TestResuming:
    @pytest.fixture(scope="class")
    def checkpoints(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("checkpoints")
        with watching(None):
            trainer(gpt2(), folder, save_strategy="steps", save_steps=2).train()
        return folder

    def test_trainer_from_the_weights_alone(self, watched, checkpoints, tmp_path):
        with watched():
            trainer(GPT2LMHeadModel.from_pretrained(checkpoints / "checkpoint-2"), tmp_path).train()
        found = watched.alarm("incomplete-resume")
        assert found.step == 1 and "step 2 of 4" in found.message

    def test_a_new_stage_on_other_data(self, watched, checkpoints, tmp_path):
        with watched():
            model = GPT2LMHeadModel.from_pretrained(checkpoints / "checkpoint-2")
            trainer(model, tmp_path, rows=6, max_steps=1).train()
        assert watched.noted("incomplete-resume")

    def test_a_sound_resume_and_a_later_stage(self, watched, checkpoints, tmp_path):
        with watched():
            model = GPT2LMHeadModel.from_pretrained(checkpoints / "checkpoint-2")
            trainer(model, tmp_path).train(str(checkpoints / "checkpoint-2"))
            trainer(model, tmp_path).train()
        assert watched.cleared("incomplete-resume")

    def test_trainer_without_the_optimizers_file(self, watched, tmp_path):
        with watched():
            trainer(gpt2(), tmp_path, save_strategy="steps", save_steps=2, save_only_model=True).train()
            trainer(gpt2(), tmp_path).train(str(tmp_path / "checkpoint-2"))
        assert watched.alarm("incomplete-resume").step == 3

    @pytest.mark.parametrize("restored", [1, 2, 3], ids=["weights", "and-optimizer", "and-scheduler"])
    def test_plain_loop(self, watched, tmp_path, restored):
        def parts():
            model = gpt2()
            optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
            scheduler = get_linear_schedule_with_warmup(optimizer, 3, 20)
            return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

        first = parts()
        loop(steps=4, **first)
        torch.save({name: part.state_dict() for name, part in first.items()}, tmp_path / "last.pt")
        with watched():
            second, checkpoint = parts(), torch.load(tmp_path / "last.pt")
            for name in list(second)[:restored]:
                second[name].load_state_dict(checkpoint[name])
            loop(steps=2, **second)
        if restored == 3:
            assert watched.cleared("incomplete-resume")
        else:
            assert ("starts empty", "scheduler")[restored - 1] in watched.alarm("incomplete-resume").message

    @pytest.mark.parametrize("greater", [None, False])
    def test_the_best_checkpoint(self, watched, tmp_path, greater):
        with watched():
            settings = {"metric_for_best_model": "eval_wer", "greater_is_better": greater}
            trainer(gpt2(), tmp_path, max_steps=1, **settings).train()
        name = "best-checkpoint-reversed"
        assert watched.cleared(name) if greater is False else "=False" in watched.alarm(name).fix
