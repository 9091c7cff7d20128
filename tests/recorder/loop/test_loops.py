"""Training loops beyond Trainer, on the real libraries: each is followed step for step, unchanged, with no alarm."""

import copy
import inspect
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import set_seed

import trainwreck
from recorder import tiny
from trainwreck.detectors.judge import judge
from trainwreck.recorder.batches.draws import Draws
from trainwreck.run.recording import read_recording
from trainwreck.run.recording.reader import RecordingReader
from watching import alarms, faults_of_the_recorder, record, watching, weights_of

STEPS = 12


def fit(module, validation=None, **settings):
    import lightning

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", enable_model_summary=False, **quiet | settings)
    trainer.fit(module, tiny.loader(tiny.texts(96)), validation)
    return weights_of(module)


def language_module():
    import lightning

    class Tuned(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny.causal().train()

        def training_step(self, batch, _):
            return self.model(**batch).loss

        def validation_step(self, batch, _):
            self.log("val_loss", self.model(**batch).loss, batch_size=4)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 3e-3)

    return Tuned()


def lightning_with_accumulation():
    return fit(language_module(), max_steps=STEPS, accumulate_grad_batches=2, gradient_clip_val=1.0)


def lightning_with_manual_optimization():
    module = language_module()

    def training_step(module, batch, index):
        module.manual_backward(module.model(**batch).loss / 2)
        if index % 2:
            module.optimizers().step()
            module.optimizers().zero_grad()

    module.automatic_optimization, type(module).training_step = False, training_step
    return fit(module, max_steps=STEPS)


def lightning_with_several_fits():
    validation = tiny.loader(tiny.texts(8, seed=1), shuffle=False)
    return [
        fit(language_module(), max_steps=STEPS, **settings)
        for settings in ({}, {"precision": "bf16-mixed"}, {"validation": validation, "val_check_interval": 4})
    ]


def fabric():
    import lightning

    runner, model = lightning.Fabric(accelerator="cpu", precision="bf16-mixed"), tiny.causal().train()
    wrapped, optimizer = runner.setup(model, torch.optim.AdamW(model.parameters(), 3e-3))
    for batch in runner.setup_dataloaders(tiny.loader(tiny.texts(4 * STEPS))):
        runner.backward(wrapped(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def sentence_embeddings(loss_name, folder, **loss_settings):
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer import losses

    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=384, **sizes)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    model, anchors = st.SentenceTransformer(str(folder), device="cpu"), tiny.texts(96, longest=8)
    pairs = Dataset.from_dict({"anchor": anchors, "positive": [text.split(" ", 1)[1] for text in anchors]})
    settings = tiny.arguments(
        st.SentenceTransformerTrainingArguments, max_steps=STEPS, per_device_train_batch_size=8
    )
    loss = getattr(losses, loss_name)(model, **loss_settings)
    return tiny.trained(st.SentenceTransformerTrainer(model, settings, pairs, loss=loss))


def sentence_transformers(folder):
    return sentence_embeddings("MultipleNegativesRankingLoss", folder)


def sentence_transformers_with_cached_gradients(folder):
    return sentence_embeddings("CachedMultipleNegativesRankingLoss", folder, mini_batch_size=4)


def diffusion():
    from accelerate import Accelerator
    from diffusers import DDPMScheduler, UNet2DModel
    from diffusers.optimization import get_cosine_schedule_with_warmup
    from diffusers.training_utils import EMAModel

    set_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "norm_num_groups": 4}
    model = UNet2DModel(8, 1, 1, block_out_channels=[8], layers_per_block=1, **blocks)
    noising, average = DDPMScheduler(100), EMAModel(model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    images = torch.utils.data.DataLoader(torch.rand(8 * STEPS, 1, 1, 8).expand(-1, 1, 8, 8), 8, shuffle=True)
    accelerator, schedule = Accelerator(cpu=True), get_cosine_schedule_with_warmup(optimizer, 2, STEPS)
    model, optimizer, images, schedule = accelerator.prepare(model, optimizer, images, schedule)
    for clean in images:
        noise, times = torch.randn_like(clean), torch.randint(100, (len(clean),))
        accelerator.backward(F.mse_loss(model(noising.add_noise(clean, noise, times), times).sample, noise))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        average.step(model.parameters())
    return weights_of(model)


def distillation():
    """The teacher is called last, and without `no_grad`."""
    teacher, student = tiny.causal("gpt2", initializer_range=0.3).eval(), tiny.causal().train()
    optimizer = torch.optim.AdamW(student.parameters(), 3e-3)
    for batch in tiny.loader(tiny.texts(4 * STEPS)):
        own, taught = student(**batch), teacher(**batch).logits.detach()
        divergence = F.kl_div(own.logits.log_softmax(-1), taught.softmax(-1), reduction="none")
        (own.loss + divergence.sum(-1)[batch["attention_mask"].bool()].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(student)


class Generator(torch.nn.Sequential):
    pass


class Discriminator(torch.nn.Sequential):
    pass


def gan():
    """The generator's loss rises as the discriminator learns."""
    set_seed(0)
    generator = Generator(torch.nn.Linear(4, 48), torch.nn.ReLU(), torch.nn.Linear(48, 24))
    discriminator = Discriminator(torch.nn.Linear(24, 96), torch.nn.LeakyReLU(0.2), torch.nn.Linear(96, 1))
    for_generator, for_discriminator = (
        torch.optim.Adam(model.parameters(), 2e-3, (0.5, 0.999)) for model in (generator, discriminator)
    )
    centre = 3 * torch.randn(24)
    for _ in range(5 * STEPS):
        fake = generator(torch.randn(32, 4))
        for_discriminator.zero_grad()
        real_scores, fake_scores = discriminator(centre + torch.randn(32, 24)), discriminator(fake.detach())
        (F.softplus(-real_scores) + F.softplus(fake_scores)).mean().backward()
        for_discriminator.step()
        for_generator.zero_grad()
        F.softplus(-discriminator(fake)).mean().backward()
        for_generator.step()
    return weights_of(generator), weights_of(discriminator)


def updates_by_hand():
    model = tiny.causal().train()
    for index, batch in enumerate(tiny.loader(tiny.texts(8 * STEPS))):
        (model(**batch).loss / 2).backward()
        if index % 2:
            for weight in model.parameters():
                weight.data -= 0.3 * weight.grad
            model.zero_grad()
    return weights_of(model)


def updates_from_autograd_grad():
    model = tiny.Bigram()
    for batch in tiny.loader(tiny.texts(4 * STEPS)):
        weights = list(model.parameters())
        gradients = torch.autograd.grad(model(**batch)["loss"], weights)
        with torch.no_grad():
            torch._foreach_add_(weights, gradients, alpha=-0.5)
    return weights_of(model)


def two_threads(spoil=lambda model, step: None):
    """They keep pace with each other. Threads share the random generator, so nothing here draws from it."""
    first = tiny.Bigram(torch.nn.Tanh())
    models, together = [first, copy.deepcopy(first)], threading.Barrier(2, timeout=60)
    batches = [list(tiny.loader(tiny.texts(4 * STEPS, seed))) for seed in (0, 1)]

    def train(index):
        def before_update(step):
            together.wait()
            if index:
                spoil(models[index], step)

        tiny.loop(models[index], batches[index], before_update=before_update)

    threads = [threading.Thread(target=train, args=(index,)) for index in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return list(map(weights_of, models))


LLAMA = [("LlamaForCausalLM", STEPS)]
LOOPS = {
    lightning_with_accumulation: LLAMA,
    lightning_with_manual_optimization: LLAMA,
    lightning_with_several_fits: 3 * LLAMA,
    fabric: LLAMA,
    sentence_transformers: [("SentenceTransformer", STEPS)],
    sentence_transformers_with_cached_gradients: [("SentenceTransformer", STEPS)],
    diffusion: [("UNet2DModel", STEPS)],
    distillation: LLAMA,
    gan: [("Discriminator", 5 * STEPS), ("Generator", 5 * STEPS)],
    updates_by_hand: LLAMA,
    updates_from_autograd_grad: [("Bigram", STEPS)],
    two_threads: 2 * [("Bigram", STEPS)],
}


@pytest.mark.parametrize("train", LOOPS)
def test_the_loop_is_followed_unchanged_and_gets_no_alarm(train, tmp_path):
    arguments = [tmp_path / "base"] if "folder" in inspect.signature(train).parameters else []
    weights = []
    for out in (None, tmp_path / "recording"):
        with watching(out):
            weights.append(train(*arguments))
    assert weights[0] == weights[1]

    named = RecordingReader(tmp_path / "recording").read_labelled()
    assert [(one.label, one.run.last_step) for one in named] == LOOPS[train]
    for run in (one.run for one in named):
        assert len(run.curve("loss")) == len(run.curve("grad_norm")) == run.last_step
        assert not faults_of_the_recorder(run)
        assert not alarms(run)
        assert judge(run).verdict == "clean"


def test_a_nan_in_one_thread_is_found_in_that_threads_run(tmp_path):
    def spoil(model, step):
        if step == 6:
            model.head.weight.grad.fill_(torch.nan)

    with watching(tmp_path):
        two_threads(spoil)
    assert sorted("nonfinite" in alarms(run) for run in read_recording(tmp_path)) == [False, True]


def copied(trainer):
    """Unsloth rewrites a trainer's source into a module of its own, so the copy is no subclass of trl's."""
    module = sys.modules["copied_trainers"] = types.ModuleType("copied_trainers")
    vars(module).update({k: v for k, v in vars(sys.modules[trainer.__module__]).items() if k[:2] != "__"})
    exec(inspect.getsource(trainer).replace(f"class {trainer.__name__}", "class Copy", 1), vars(module))
    return module.Copy


def test_a_copied_grpo_trainer_is_known_by_what_it_does(tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    def train():
        copied(GRPOTrainer)(
            tiny.causal(),
            reward_funcs=lambda completions, **_: [0.0] * len(completions),
            args=tiny.arguments(GRPOConfig, num_generations=2, max_completion_length=4, max_steps=10),
            train_dataset=Dataset.from_dict({"prompt": tiny.texts(32)}),
            processing_class=tiny.tokenizer(),
        ).train()

    assert next(iter(alarms(record(train, tmp_path)))) == "no-reward-variance"


def test_a_copied_dpo_trainer_is_known_by_what_it_does(tmp_path):
    from trl import DPOConfig, DPOTrainer

    answers = {"chosen": [" amber amber."] * 40, "rejected": [f" {text}" for text in tiny.texts(40, 1)]}
    rows = Dataset.from_dict({"prompt": tiny.texts(40), **answers})

    def train(kind):
        settings = {"train_dataset": rows, "processing_class": tiny.tokenizer()}
        kind(tiny.causal(), tiny.causal(), tiny.arguments(DPOConfig), **settings).train()

    original = judge(record(lambda: train(DPOTrainer), tmp_path / "original"))
    copy = judge(record(lambda: train(copied(DPOTrainer)), tmp_path / "copy"))
    assert "dpo-no-signal" in copy.passed
    assert (copy.verdict, copy.passed) == ("clean", original.passed)


def never_steps():
    model = tiny.Bigram()
    for batch in tiny.loader(tiny.texts(160)):
        model(**batch)["loss"].backward()
        model.zero_grad()


def differentiates_with_torch_func():
    model = tiny.Bigram(torch.nn.Tanh())
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    gradient = torch.func.grad(lambda w, batch: torch.func.functional_call(model, w, (), dict(batch))["loss"])
    for batch in tiny.loader(tiny.texts(160)):
        weights = {name: weights[name] - 0.5 * part for name, part in gradient(weights, batch).items()}


@pytest.mark.parametrize(
    ("train", "said"),
    [
        (never_steps, "30 backward passes and no optimizer step were seen"),
        (differentiates_with_torch_func, "30 forward passes under torch.func"),
    ],
)
def test_a_loop_that_cannot_be_followed_is_told_while_it_runs_and_is_never_clean(train, said, tmp_path):
    with watching(tmp_path):
        train()
        assert said in str(trainwreck.diagnose(tmp_path))
    assert trainwreck.diagnose(tmp_path).verdict == "undecided"


def test_a_data_set_at_the_address_of_a_freed_one_is_another_data_set():
    draws, keys_by_address = Draws(), {}
    for _ in range(50):
        iterator = iter(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(2, 3))))
        again = iter(torch.utils.data.DataLoader(iterator._dataset))
        draws.delivered(iterator, next(iterator))
        key = draws.waiting()[-1].dataset_key
        draws.delivered(again, next(again))
        assert draws.waiting()[-1].dataset_key == key
        keys_by_address.setdefault(id(iterator._dataset), []).append(key)
    assert len(keys_by_address) < 50
    assert len({key for keys in keys_by_address.values() for key in keys}) == 50
