"""Adapters that cannot train, that leave weights unsaved, or that a merge loses."""

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from detectors.causes.around_training.conftest import gpt2, loop, lora, texts
from watching import on_ranks, weights_of

pytestmark = pytest.mark.filterwarnings("ignore")


class TestAdapterThatCannotTrain:
    def test_loaded_for_inference(self, watched, saved):
        with watched():
            model = PeftModel.from_pretrained(gpt2(), saved / "adapter")
            model.enable_input_require_grads()
            loop(model)
        found = watched.alarm("adapter-frozen")
        assert (found.step, found.severity) == (1, "error") and "is_trainable=True" in found.fix

    def test_frozen_afterwards_so_that_backward_raises(self, watched):
        with pytest.raises(RuntimeError, match="does not require grad"), watched():
            loop(lora(gpt2()).requires_grad_(False))
        assert "before the adapter is added" in watched.alarm("adapter-frozen").fix

    def test_loaded_to_train(self, watched, saved):
        with watched():
            loop(PeftModel.from_pretrained(gpt2(), saved / "adapter", is_trainable=True))
        assert watched.cleared("adapter-frozen")

    def test_a_second_adapter_beside_a_frozen_one(self, watched, saved):
        with watched():
            model = PeftModel.from_pretrained(gpt2(), saved / "adapter")
            model.add_adapter("second", LoraConfig(target_modules=["c_fc"]))
            model.set_adapter("second")
            loop(model)
        assert watched.cleared("adapter-frozen")

    def test_a_target_that_misses(self, watched):
        with watched():
            loop(lora(gpt2(), target_modules=["c_fc", "cattn"]))
        assert "c_attn" in watched.alarm("adapter-target-missed").message

    def test_a_target_of_another_architecture(self, watched):
        with watched():
            loop(lora(gpt2(), target_modules=["c_attn", "query_key_value", "q_proj"]))
        assert watched.noted("adapter-target-missed")


class TestWhatTheAdapterSaves:
    def classify(self, saved, **settings):
        base = AutoModelForSequenceClassification.from_pretrained(saved / "bert")
        model = lora(base, target_modules=["query"], **settings)
        loop(model, labels=torch.tensor([0, 1, 0, 1]))
        return model

    def test_a_new_pooler_that_the_task_type_does_not_cover(self, watched, saved):
        with watched():
            self.classify(saved, task_type="SEQ_CLS")
        found = watched.alarm("weights-left-out-of-adapter")
        assert found.step == 1 and found.evidence["fresh_unsaved"] == ["bert.pooler.dense"]

    def test_the_advised_fix_gives_the_model_back(self, watched, saved, tmp_path):
        with watched():
            model = self.classify(saved, modules_to_save=["bert.pooler.dense", "classifier"]).eval()
            model.save_pretrained(tmp_path / "adapter")
            base = AutoModelForSequenceClassification.from_pretrained(saved / "bert")
            ids = texts()
            assert torch.equal(
                PeftModel.from_pretrained(base, tmp_path / "adapter")(ids).logits, model(ids).logits
            )
        assert watched.cleared("weights-left-out-of-adapter") and watched.cleared("save-mismatch")

    def test_merged_and_saved_whole(self, watched, saved, tmp_path):
        with watched():
            self.classify(saved).merge_and_unload().save_pretrained(tmp_path / "whole")
        assert watched.cleared("weights-left-out-of-adapter")

    def test_a_norm_unfrozen_by_hand(self, watched):
        with watched():
            model = lora(gpt2())
            model.transformer.ln_f.requires_grad_(True)
            loop(model)
        assert "['ln_f']" in watched.alarm("weights-left-out-of-adapter").fix

    @pytest.mark.parametrize(
        "config",
        [
            LoraConfig(target_modules=["c_attn"], bias="all", use_dora=True),
            LoraConfig(target_modules=["c_attn"], trainable_token_indices=[1, 2]),
            IA3Config(task_type="CAUSAL_LM"),
            PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        ],
        ids=["biases", "tokens", "ia3", "prompt"],
    )
    def test_other_methods_through_a_whole_round(self, watched, saved, tmp_path, config):
        with watched():
            model = get_peft_model(AutoModelForCausalLM.from_pretrained(saved / "gpt2"), config)
            loop(model)
            model.save_pretrained(tmp_path / "adapter")
            PeftModel.from_pretrained(gpt2(), tmp_path / "adapter")
        assert watched.cleared("weights-left-out-of-adapter") and watched.cleared("weights-not-loaded")

    def test_the_base_saved_with_the_adapter_inside(self, watched, tmp_path):
        with watched():
            base = gpt2()
            loop(lora(base))
            base.save_pretrained(tmp_path / "model")
        assert "base_layer" in watched.alarm("save-mismatch").message


class TestMerging:
    def merged(self, saved, **settings):
        base = AutoModelForCausalLM.from_pretrained(saved / "gpt2", device_map="cpu", **settings)
        return PeftModel.from_pretrained(base, saved / "adapter").merge_and_unload()

    def test_into_4_bits(self, watched, saved):
        with watched():
            self.merged(saved, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
        assert watched.alarm("merge-loses-adapter").evidence["storage"] == "4-bit"

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_into_floats(self, watched, saved, dtype):
        with watched():
            merged = self.merged(saved, dtype=dtype)
        assert watched.cleared("merge-loses-adapter")
        assert weights_of(merged) == weights_of(self.merged(saved, dtype=dtype))


def test_two_ranks_give_one_finding(watched, saved):
    def train():
        torch.distributed.init_process_group("gloo")
        base = AutoModelForSequenceClassification.from_pretrained(saved / "bert")
        model = torch.nn.parallel.DistributedDataParallel(lora(base, target_modules=["query"]))
        loop(model, labels=torch.tensor([0, 1, 0, 1]))

    on_ranks(train, watched.out)
    assert "classifier" in watched.alarm("weights-left-out-of-adapter").message
