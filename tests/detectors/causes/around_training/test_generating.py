"""The prompts of `generate`, its length limit and its stop tokens."""

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

from detectors.causes.around_training.conftest import (
    END_OF_TURN,
    EOS,
    PAD,
    WORDS,
    gpt2,
    loop,
    texts,
    tokenizer,
)
from trainwreck.run.measurements.generation import Generation
from trainwreck.run.recording import read_recording

pytestmark = pytest.mark.filterwarnings("ignore")


def t5():
    torch.manual_seed(0)
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": WORDS}
    model = T5ForConditionalGeneration(T5Config(**shape, decoder_start_token_id=PAD))
    model.generation_config.suppress_tokens = [EOS]
    return model


class TestGenerating:
    @pytest.mark.parametrize("side", ["left", "right"])
    @pytest.mark.parametrize("masked", [True, False])
    def test_padding(self, watched, side, masked):
        with watched():
            batch = tokenizer()(["w4 w5 w6 w7", "w8"], padding=True, padding_side=side, return_tensors="pt")
            mask = {"attention_mask": batch["attention_mask"]} if masked else {}
            gpt2().generate(batch["input_ids"], **mask, max_new_tokens=1)
        name = "right-padded-prompts"
        assert watched.cleared(name) if side == "left" else "1 of 2 prompts" in watched.alarm(name).message

    def test_an_encoder_pads_on_the_right(self, watched):
        with watched():
            batch = tokenizer()(["w4 w5 w6 w7", "w8"], padding=True, return_tensors="pt")
            t5().generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=1)
        assert watched.cleared("right-padded-prompts")

    def test_many_calls_leave_one_event(self, watched):
        with watched():
            model = gpt2()
            for _ in range(5):
                model.generate(texts(last=5), max_new_tokens=1, min_new_tokens=1)
        assert len(read_recording(watched.out)[0].events_of(Generation)) == 1

    def test_the_answer_in_the_prompt(self, watched):
        with watched():
            ids = texts(last=5)
            gpt2().generate(ids, labels=ids.masked_fill(torch.arange(8) < 4, -100), max_new_tokens=1)
        assert watched.alarm("answer-in-prompt")

    @pytest.mark.parametrize("limit", [{}, {"max_new_tokens": 2}], ids=["default", "chosen"])
    def test_the_length_limit(self, watched, limit):
        with watched():
            model = t5()
            loop(model, labels=texts(length=30))
            model.generate(texts(), **limit)
        name = "generation-cut-short"
        assert watched.cleared(name) if limit else "30 tokens" in watched.alarm(name).message

    def test_a_limit_below_the_references(self, watched):
        with watched():
            t5().generate(texts(), labels=texts(), max_new_tokens=2)
        assert "4 of 4 references" in watched.alarm("generation-cut-short").message


class TestStopping:
    @pytest.mark.parametrize("text", [True, False])
    def test_a_taught_terminator_is_no_stop_id(self, watched, text):
        with watched(text=text):
            tokenizer()
            loop(gpt2(), last=END_OF_TURN)
        found = watched.alarm("stop-token-mismatch")
        assert found.step == 1 and "<|end|>" in found.message

    @pytest.mark.parametrize("last", [EOS, END_OF_TURN, 7])
    def test_other_endings(self, watched, last):
        with watched():
            tokenizer()
            loop(gpt2(eos_token_id=[EOS, END_OF_TURN]), last=last)
        assert watched.cleared("stop-token-mismatch")

    def test_set_just_before_saving(self, watched, tmp_path):
        with watched():
            tokenizer()
            model = gpt2()
            loop(model, last=END_OF_TURN)
            model.generation_config.eos_token_id = [EOS, END_OF_TURN]
            model.save_pretrained(tmp_path / "model")
        assert watched.cleared("stop-token-mismatch")

    @pytest.mark.parametrize("stops", [[EOS], [EOS, END_OF_TURN]])
    def test_replies_in_a_script_that_never_trains(self, watched, stops):
        def script(_, ids):
            return [END_OF_TURN if len(ids) == 9 else 5]

        with watched():
            tokenizer()
            gpt2().generate(
                texts(last=4), max_new_tokens=5, eos_token_id=stops, prefix_allowed_tokens_fn=script
            )
        name = "stop-token-mismatch"
        assert watched.cleared(name) if END_OF_TURN in stops else "4 of 4" in watched.alarm(name).message
