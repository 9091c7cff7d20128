"""What happens around training, on GPT-2, BERT and T5. The cases all use Mistral."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from trainwreck.detectors import DETECTORS
from trainwreck.detectors.judge import judge
from trainwreck.run.recording import read_recording
from watching import faults_of_the_recorder, watching

NAMES = """
    adapter-frozen adapter-target-missed answer-in-prompt best-checkpoint-reversed generation-cut-short
    incomplete-resume merge-loses-adapter right-padded-prompts save-mismatch stop-token-mismatch
    weights-left-out-of-adapter weights-not-loaded
""".split()  # noqa: SIM905
OURS = [detector for detector in DETECTORS if detector.name in NAMES]
PAD, EOS, END_OF_TURN, WORDS = 0, 1, 2, 40


def tokenizer():
    pieces = ["[PAD]", "[EOS]", "<|end|>", *(f"w{number}" for number in range(3, WORDS))]
    core = Tokenizer(models.WordLevel({piece: number for number, piece in enumerate(pieces)}, "w3"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", eos_token="[EOS]")
    made.add_tokens(["<|end|>"], special_tokens=True)
    made.chat_template = "{% for message in messages %}{{ message.content }} <|end|> {% endfor %}"
    return made


def gpt2(**settings):
    torch.manual_seed(0)
    shape = {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 64, "vocab_size": WORDS}
    special = {"bos_token_id": None, "eos_token_id": EOS, "pad_token_id": PAD}
    return GPT2LMHeadModel(GPT2Config(**(shape | special | settings)))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    gpt2().save_pretrained(folder / "gpt2")
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertForMaskedLM(BertConfig(vocab_size=WORDS, **shape)).save_pretrained(folder / "bert")
    adapted = lora(gpt2())
    adapted.save_pretrained(folder / "untrained")
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-3)
    adapted.save_pretrained(folder / "adapter")
    return folder


def lora(model, **settings):
    return get_peft_model(model, LoraConfig(**({"r": 4, "target_modules": ["c_attn"]} | settings)))


def texts(count=4, last=EOS, length=8):
    ids = torch.randint(3, WORDS, (count, length))
    ids[:, -1] = last
    return ids


def loop(model, steps=1, optimizer=None, scheduler=None, labels=None, last=EOS):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(steps):
        ids = texts(last=last)
        model(input_ids=ids, labels=ids if labels is None else labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def findings_in(out):
    runs = read_recording(out)
    assert not any(map(faults_of_the_recorder, runs))
    return [judge(run, detectors=OURS) for run in runs]


class Watched:
    def __init__(self, out):
        self.out = out

    def __call__(self, **options):
        return watching(self.out, **options)

    def alarm(self, name):
        """The only alarm, which must be this detector's."""
        (found,) = [one for run in findings_in(self.out) for one in run.findings if one.is_alarm]
        assert found.detector == name
        return found

    def cleared(self, name):
        judged = findings_in(self.out)
        assert not [one for run in judged for one in run.findings if one.is_alarm]
        return any(name in run.passed for run in judged)

    def noted(self, name):
        found = [one for run in findings_in(self.out) for one in run.findings]
        return [(one.detector, one.severity) for one in found] == [(name, "note")]


@pytest.fixture
def watched(tmp_path):
    return Watched(tmp_path / "recording")
