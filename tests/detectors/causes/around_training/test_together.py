"""What holds for all of these detectors, and for all that the recorder does for them."""

import pickle

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from detectors.causes.around_training.conftest import NAMES, OURS, loop, texts, tokenizer
from trainwreck.detectors.judge import judge
from trainwreck.run.model import Run
from watching import watching, weights_of

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_log_is_not_checked():
    assert sorted(judge(Run(curves={}), detectors=OURS).not_checked) == NAMES


def test_a_whole_round_is_bit_identical(saved, tmp_path):
    def whole_round(out):
        with watching(out):
            tokenizer()
            torch.manual_seed(1)
            base = AutoModelForCausalLM.from_pretrained(saved / "gpt2")
            model = PeftModel.from_pretrained(base, saved / "adapter", is_trainable=True).train()
            loop(model, steps=2)
            merged = model.merge_and_unload()
            written = merged.generate(texts(last=5), do_sample=True, max_new_tokens=4)
            assert pickle.loads(pickle.dumps(torch.load)) is torch.load
        return weights_of(merged), written.tolist(), torch.get_rng_state().tolist()

    assert whole_round(tmp_path / "recording") == whole_round(None)
