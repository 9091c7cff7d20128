"""Weights that a load does not put into the model."""

from random import Random

import pytest
import torch
from peft import PeftModel
from transformers import AutoModel, AutoModelForCausalLM

from detectors.causes.around_training.conftest import findings_in, gpt2, lora

pytestmark = pytest.mark.filterwarnings("ignore")


class TestLoading:
    def test_onto_a_wrapped_model(self, watched, saved):
        with watched():
            PeftModel.from_pretrained(lora(gpt2()), saved / "adapter")
        assert "get_peft_model" in watched.alarm("weights-not-loaded").fix

    def test_onto_another_class(self, watched, saved):
        with watched():
            PeftModel.from_pretrained(AutoModel.from_pretrained(saved / "gpt2"), saved / "adapter")
        assert "class" in watched.alarm("weights-not-loaded").fix

    def test_an_adapter_that_was_never_trained(self, watched, saved):
        with watched():
            PeftModel.from_pretrained(gpt2(), saved / "untrained")
        assert "lora_B" in watched.alarm("weights-not-loaded").message

    def test_through_transformers(self, watched, saved):
        with watched():
            AutoModelForCausalLM.from_pretrained(saved / "gpt2").load_adapter(str(saved / "adapter"))
        assert watched.cleared("weights-not-loaded")

    def test_a_compiled_models_names(self, watched, tmp_path):
        model = gpt2()
        renamed = {f"_orig_mod.{name}": weight.clone() for name, weight in model.state_dict().items()}
        model.save_pretrained(tmp_path / "model", state_dict=renamed)
        with watched():
            AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        assert "_orig_mod." in watched.alarm("weights-not-loaded").message

    @pytest.mark.parametrize("retried", [False, True])
    def test_a_prefix_under_strict_false(self, watched, retried):
        weights = gpt2().state_dict()
        with watched():
            model = gpt2()
            model.load_state_dict({f"net.{name}": weight for name, weight in weights.items()}, strict=False)
            if retried:
                model.load_state_dict(weights)
        assert watched.cleared("weights-not-loaded") if retried else watched.alarm("weights-not-loaded")


@pytest.mark.parametrize("seed", range(20))
def test_any_prefix_is_found_and_any_part_of_a_file_is_not(watched, seed):
    random = Random(seed)
    blocks = {f"block{number}": torch.nn.Linear(2, 2) for number in range(random.randint(2, 6))}
    model = torch.nn.ModuleDict({"body": torch.nn.ModuleDict(blocks)})
    prefix = "".join(random.choices(["module.", "_orig_mod.", "model.", "backbone."], k=seed % 3))
    weights = {prefix + name: weight for name, weight in model.state_dict().items()}
    part = dict(random.sample(sorted(weights.items()), random.randint(2, len(weights))))
    with watched():
        model.load_state_dict(part | {"old_head.weight": torch.zeros(1)}, strict=False)
    if prefix:
        assert watched.alarm("weights-not-loaded").evidence["lost"] == len(part)
    else:
        assert not any(run.findings for run in findings_in(watched.out))
