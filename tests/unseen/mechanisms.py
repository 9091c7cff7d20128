"""Mechanisms of public reports, each as a short training script with a `broken` switch.

They were written with the detectors at hand, so they show that a kind of fault is named, and are no first try.
"""

import copy
import tempfile
import warnings

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DistributedSampler, TensorDataset

from recorder import tiny
from unseen.parts import CLASSES, FEATURES, WORDS, batches, evaluate, mlp, pictures, points, sentences, train

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
MECHANISMS = {}  # a script -> the detector that names its cause, or None for a miss, and its report if it has one


def named_by(detector, report=None):
    def register(script):
        MECHANISMS[script] = detector, report
        return script

    return register


# The loss


@named_by("loss-wrong-input", "github.com/microsoft/ProDA/issues/20")
def kl_input_not_log(broken):
    teacher, (inputs, _) = mlp(), points(160)
    as_input = functional.softmax if broken else functional.log_softmax
    loader = batches((inputs, (3 * teacher(inputs)).softmax(1).detach()))
    train(mlp(), loader, lambda out, soft: functional.kl_div(as_input(out, 1), soft, reduction="batchmean"))


@named_by("loss-wrong-input", "github.com/huggingface/transformers/issues/45479")
def single_logit_cross_entropy(broken):
    inputs, classes = points(160)
    targets = (classes > 1).float()[:, None]
    loss = functional.cross_entropy if broken else functional.binary_cross_entropy_with_logits
    train(mlp(1), batches((inputs, targets)), loss)


@named_by("loss-wrong-input")
def softmax_over_the_batch(broken):
    train(
        mlp(),
        batches(points(160)),
        lambda out, y: functional.nll_loss(out.log_softmax(0 if broken else 1), y),
    )


@named_by("loss-broadcast")
def regression_broadcast_in_a_formula(broken):
    inputs, _ = points(160)
    train(
        mlp(1),
        batches((inputs, inputs[:, 0])),
        lambda out, y: ((out if broken else out[:, 0]) - y).abs().mean(),
    )


@named_by("loss-broadcast")
def mask_broadcast_with_the_warning_silenced(broken):
    with warnings.catch_warnings(action="ignore"):
        images, masks = pictures(160)
        train(
            nn.Conv2d(3, 1, 1),
            batches((images, masks.float() if broken else masks[:, None].float()), 4),
            nn.MSELoss(),
        )


@named_by("unusable-targets")
def binary_targets_of_minus_one(broken):
    inputs, classes = points(160)
    targets = (classes > 1).float()[:, None]
    train(mlp(1), batches((inputs, 2 * targets - 1 if broken else targets)), nn.BCEWithLogitsLoss())


@named_by("unusable-targets", "github.com/SeanNaren/warp-ctc/issues/59")
def ctc_target_longer_than_input(broken):
    def loss(out, labels):
        frames, lengths = torch.full((len(out),), out.shape[2]), torch.full((len(out),), 6)
        return functional.ctc_loss(
            out.permute(2, 0, 1).log_softmax(2), labels, frames, lengths, zero_infinity=True
        )

    labels = torch.randint(1, 5, (160, 6))
    audio = functional.one_hot(labels, 5).float().repeat_interleave(4, 1).transpose(1, 2).contiguous()
    train(nn.Conv1d(5, 5, 3, stride=8 if broken else 1), batches((audio, labels)), loss)


def segment(masks_of):
    images, masks = pictures(160)
    train(nn.Conv2d(3, 2, 1), batches((images, masks_of(masks))), nn.CrossEntropyLoss(ignore_index=255))


@named_by("unusable-targets", "github.com/open-mmlab/mmsegmentation/issues/1609")
def foreground_is_ignore_index(broken):
    segment(lambda masks: masks * (255 if broken else 1))


@named_by("unusable-targets", "github.com/open-mmlab/mmsegmentation/issues/2508")
def background_reduced_away(broken):
    segment(lambda masks: torch.where(masks == 0, 255, masks - 1) if broken else masks)


@named_by(None, "github.com/huggingface/diffusers/pull/1455")
def diffusion_wrong_target(broken):
    clean, noise = points(160)[0], torch.randn(160, FEATURES)
    velocity = 0.8 * noise - 0.6 * clean
    train(
        mlp(FEATURES),
        batches((0.8 * clean + 0.6 * noise, noise if broken else velocity)),
        functional.mse_loss,
    )


@named_by("labels-misaligned")
def own_loss_skips_the_shift(broken):
    model = tiny.causal()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for ids in torch.randint(2, 384, (4, 4, 16)):
        scores = model(input_ids=ids).logits.log_softmax(-1)
        picked = scores.gather(-1, ids[..., None]) if broken else scores[:, :-1].gather(-1, ids[:, 1:, None])
        (-0.9 * picked.mean() - 0.1 * scores.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


# The gradient and the optimizer


@named_by("clipping-misplaced", "github.com/PixArt-alpha/PixArt-alpha/pull/160")
def clip_gets_spent_iterator(broken):
    model = mlp()
    weights = filter(lambda weight: weight.requires_grad, model.parameters())
    weights = weights if broken else list(weights)
    optimizer = torch.optim.Adam(weights, 1e-2)
    train(
        model,
        batches(points(160)),
        optimizer=optimizer,
        between=lambda: nn.utils.clip_grad_norm_(weights, 1.0),
    )


@named_by("clipping-misplaced")
def clip_after_the_step(broken):
    model = mlp()
    when = "after" if broken else "between"
    train(model, batches(points(160)), **{when: lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)})


@named_by("clipping-misplaced", "github.com/pytorch/pytorch/issues/40907")
def clip_values_before_unscale(broken):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs, targets in batches(points(160)):
        scaler.scale(functional.cross_entropy(model(inputs), targets)).backward()
        if not broken:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@named_by("not-frozen", "github.com/CSCYQJ/MICCAI23-ProtoContra-SFDA/issues/18")
def freeze_flag_set_on_module(broken):
    model = mlp()
    if broken:
        model[0].requires_grad = False
    else:
        model[0].requires_grad_(False)
    train(model, batches(points(160)))


class Stack(nn.Module):
    def __init__(self, container, fresh_head=False):
        super().__init__()
        self.first, self.head, self.fresh_head = nn.Linear(FEATURES, 16), nn.Linear(16, CLASSES), fresh_head
        self.blocks = container([nn.Linear(16, 16) for _ in range(2)])

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = block(hidden).relu()
        return (nn.Linear(16, CLASSES) if self.fresh_head else self.head)(hidden)


@named_by("unregistered-weights", "github.com/pytorch/pytorch/issues/715")
def layers_in_plain_list(broken):
    train(Stack(list if broken else nn.ModuleList), batches(points(160)))


@named_by("unregistered-weights")
def layer_built_in_forward(broken):
    train(Stack(nn.ModuleList, fresh_head=broken), batches(points(160)))


@named_by(None, "github.com/huggingface/diffusers/issues/1176")
def decay_shrinks_frozen_rows(broken):
    model = nn.Sequential(nn.EmbeddingBag(WORDS, CLASSES))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.5 if broken else 0)
    train(
        model, batches(sentences(160)), optimizer=optimizer, between=lambda: model[0].weight.grad[21:].zero_()
    )


def scheduled(make, each_step=True, epochs=4):
    model, loader = mlp(), batches(points(320))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    scheduler = make(optimizer)
    for _ in range(epochs):
        train(model, loader, optimizer=optimizer, after=scheduler.step if each_step else None)
        if not each_step:
            scheduler.step()


@named_by("schedule-out-of-step", "github.com/determined-ai/determined/pull/711")
def schedule_ends_early(broken):
    scheduled(
        lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 2, 20 if broken else 80)
    )


@named_by("schedule-out-of-step", "github.com/huggingface/transformers/issues/20916")
def schedule_in_steps_advances_each_epoch(broken):
    scheduled(lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 8, 80), not broken)


@named_by("schedule-out-of-step")
def schedule_in_epochs_advances_each_step(broken):
    scheduled(lambda optimizer: StepLR(optimizer, 2, 0.1), broken)


@named_by("schedule-out-of-step", "github.com/Lightning-AI/pytorch-lightning/issues/17972")
def warmup_set_after_step(broken):
    model, steps = mlp(), iter(range(1, 100))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    warm_up = {
        "after" if broken else "between": lambda: optimizer.param_groups[0].update(lr=next(steps) * 5e-4)
    }
    train(model, batches(points(160)), optimizer=optimizer, **warm_up)


@named_by("fp16-epsilon")
def fused_adam_on_float16_weights(broken):
    model = nn.Sequential(nn.EmbeddingBag(400, 32), nn.Linear(32, CLASSES)).to(
        torch.float16 if broken else None
    )
    words, classes = sentences(160)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    train(model, batches((words * torch.randint(1, 10, words.shape), classes)), optimizer=optimizer)


@named_by("outputs-collapsed", "github.com/huggingface/transformers/issues/735")
def rate_kills_every_unit(broken):
    model = nn.Sequential(
        nn.Linear(FEATURES, 16), nn.ReLU(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, CLASSES)
    )
    inputs, classes = points(1120)
    optimizer = torch.optim.Adam(model.parameters(), 2.0 if broken else 1e-2)
    train(model, batches((inputs + 3, classes)), optimizer=optimizer)


# What a sample's output depends on


class Reader(nn.Module):
    def __init__(self, batch_first=True, pools_padding=False, always_drops=False):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, CLASSES)
        self.lstm = nn.LSTM(16, 16, batch_first=batch_first)
        self.pools_padding, self.always_drops = pools_padding, always_drops

    def forward(self, input_ids, attention_mask=None):
        states = self.lstm(self.words(input_ids))[0]
        states = functional.dropout(states, 0.2, self.training or self.always_drops)
        if attention_mask is None or self.pools_padding:
            return self.head(states.mean(1))
        return self.head((states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True))


@named_by("samples-mixed", "github.com/Exorust/TorchLeet/issues/5")
def batch_first_missing(broken):
    train(Reader(batch_first=not broken), batches(sentences(160)))


def on_padded(model, mask_of, logits_of=lambda out: out):
    words, classes = sentences(160, length=14)
    words = words * (torch.arange(14) < torch.randint(4, 15, (160, 1)))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for ids, targets in batches((words, classes)):
        functional.cross_entropy(
            logits_of(model(input_ids=ids, attention_mask=mask_of(ids))), targets
        ).backward()
        optimizer.step()
        optimizer.zero_grad()


@named_by("padding-changes-output")
def mean_over_the_padding_too(broken):
    on_padded(Reader(pools_padding=broken), lambda ids: (ids != 0).long())


@named_by("padding-changes-output")
def classifier_has_another_pad_token(broken):
    config = transformers.GPT2Config(
        vocab_size=WORDS + 1,
        n_embd=16,
        n_layer=1,
        n_head=2,
        num_labels=CLASSES,
        pad_token_id=WORDS if broken else 0,
    )
    on_padded(
        transformers.GPT2ForSequenceClassification(config),
        lambda ids: (ids != 0).long(),
        lambda out: out.logits,
    )


@named_by("padding-attended", "github.com/yg211/bert_nli/pull/3")
def padding_mask_all_ones(broken):
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=WORDS, **SMALL, num_labels=CLASSES)
    )
    on_padded(
        model, lambda ids: torch.ones_like(ids) if broken else (ids != 0).long(), lambda out: out.logits
    )


# Modes and evaluation


@named_by("wrong-mode")
def dropout_ignores_eval_mode(broken):
    train(Reader(always_drops=broken), batches(sentences(160)))


def with_validation(before, after):
    model, loader, held_out = mlp(dropout=0.3), batches(points(160)), batches(points(64))
    optimizer = None
    for _ in range(3):
        optimizer = train(model, loader, optimizer=optimizer)
        model.train(before)
        evaluate(model, held_out)
        model.train(after)


@named_by("wrong-mode", "github.com/udacity/deep-learning-v2-pytorch/issues/3")
def eval_in_train_mode(broken):
    with_validation(before=broken, after=True)


@named_by("wrong-mode")
def never_back_to_train_mode(broken):
    with_validation(before=False, after=not broken)


@named_by(None, "github.com/Lightning-AI/pytorch-lightning/issues/20105")
def trained_in_eval_mode(broken):
    """It gets a note, and no alarm."""
    train(mlp(dropout=0.3).train(not broken), batches(points(160)))


@named_by("batch-norm-mismatch", "github.com/BCV-Uniandes/DMS/issues/30")
def batchnorm_tiny_batches(broken):
    images, masks = pictures(140)
    lit = images + 3 * torch.randn(140, 1, 1, 1)
    norm = nn.BatchNorm2d(8) if broken else nn.GroupNorm(8, 8)
    train(nn.Sequential(nn.Conv2d(3, 8, 1), norm, nn.ReLU(), nn.Conv2d(8, 2, 1)), batches((lit, masks), 1))


def train_and_evaluate(training, held_out):
    model = mlp()
    train(model, batches(training))
    evaluate(model.eval(), batches(held_out, 32))


@named_by("evaluation-leak", "github.com/MakazhanAlpamys/Soup/issues/680")
def oversampled_before_split(broken):
    inputs, classes = points(200)
    rows = (
        torch.randint(200, (300,))
        if broken
        else torch.cat([torch.randint(140, (240,)), torch.arange(140, 200)])
    )
    train_and_evaluate((inputs[rows[:240]], classes[rows[:240]]), (inputs[rows[240:]], classes[rows[240:]]))


@named_by("evaluation-inputs-differ")
def evaluation_is_not_normalized(broken):
    inputs, classes = points(64)
    train_and_evaluate(points(160), (0.25 * inputs + 0.45 if broken else inputs, classes))


@named_by("prompt-format-differs", "github.com/mkupermann/souprise/issues/17")
def prompt_lacks_the_cue(broken):
    model, start, cue = tiny.causal(), [5, 6], [7, 8, 9]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for words in torch.randint(20, 384, (6, 4, 10)):
        ids = torch.tensor([[*start, *row[:6], *cue, *row[6:], 1] for row in words.tolist()])
        model(input_ids=ids, labels=ids.masked_fill(torch.arange(16) < 11, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    prompt = [*start, 30, 31, 32] + ([] if broken else cue)
    model.eval().generate(torch.tensor([prompt]), max_new_tokens=2)


# Data, saving and loading


@named_by("same-order-each-epoch", "github.com/pytorch/pytorch/issues/31771")
def sampler_epoch_not_set(broken):
    model, data, optimizer = mlp(), points(160), None
    sampler = DistributedSampler(TensorDataset(*data), num_replicas=1, rank=0)
    loader = batches(data, sampler=sampler)
    for epoch in range(2):
        if not broken:
            sampler.set_epoch(epoch)
        optimizer = train(model, loader, optimizer=optimizer)


@named_by("state-dict-not-copied", "github.com/WenjieDu/PyPOTS/issues/667")
def best_state_is_alias(broken):
    model, loader = mlp(), batches(points(160))
    optimizer = train(model, loader)
    best = model.state_dict() if broken else copy.deepcopy(model.state_dict())
    train(model, loader, optimizer=optimizer)
    model.load_state_dict(best)


@named_by("tied-weights-split", "github.com/unslothai/unsloth/pull/9331")
def tied_embeddings_trained_apart(broken):
    lora = LoraConfig(
        target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=not broken
    )
    model = get_peft_model(tiny.causal(tie_word_embeddings=True), lora)
    tiny.loop(model)
    tiny.causal(tie_word_embeddings=True).load_state_dict(model.merge_and_unload().state_dict())


@named_by("decoder-start-doubled", "github.com/huggingface/transformers/issues/29973")
def decoder_start_doubled(broken):
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
    config = transformers.WhisperConfig(
        vocab_size=WORDS, num_mel_bins=4, d_model=16, max_source_positions=8, **sizes, **special
    )
    model = transformers.WhisperForConditionalGeneration(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(4):
        labels = torch.cat(
            [torch.full((4, 1), 2), torch.randint(3, WORDS, (4, 8)), torch.ones(4, 1).long()], 1
        )
        model(
            input_features=torch.randn(4, 4, 16), labels=labels[:, 0 if broken else 1 :].contiguous()
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@named_by("library-warning", "github.com/philschmid/deep-learning-pytorch-huggingface/pull/66")
def pair_columns_reversed(broken):
    import sentence_transformers as st
    from datasets import Dataset

    with tempfile.TemporaryDirectory() as folder:
        tokenizer = tiny.tokenizer()
        transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **SMALL)).save_pretrained(
            folder
        )
        tokenizer.save_pretrained(folder)
        model, texts = st.SentenceTransformer(folder, device="cpu"), tiny.texts(32)
        columns = {"anchor": [text[:20] for text in texts], "positive": texts}
        arguments = st.SentenceTransformerTrainingArguments(folder, max_steps=4, **QUIET)
        data = Dataset.from_dict(dict(reversed(columns.items())) if broken else columns)
        loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        st.SentenceTransformerTrainer(model, arguments, data, loss=loss).train()


@named_by("reward-never-earned", "github.com/verl-project/verl/pull/715")
def reward_expects_other_text(broken):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def length(completions, **_):
        return [float(len(text)) for text in completions]

    def ends_in_a_letter(completions, **_):
        decoded = [text + "</s>" if broken else text for text in completions]
        return [float(text[-1:].isalpha()) for text in decoded]

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder, max_steps=20, num_generations=4, max_completion_length=3, logging_steps=5, **QUIET
        )
        data = Dataset.from_dict({"prompt": tiny.texts(40, shortest=2, longest=3)})
        GRPOTrainer(
            tiny.causal(), [length, ends_in_a_letter], config, data, processing_class=tiny.tokenizer()
        ).train()


@named_by(None, "github.com/hiyouga/LlamaFactory/pull/7318")
def packed_positions_not_reset(broken):
    """With no BOS and no trainer, an EOS may as well end a turn."""
    tokenizer = tiny.tokenizer()
    model = tiny.causal(use_cache=False, vocab_size=len(tokenizer))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for words in torch.randint(2, len(tokenizer), (4, 2, 3, 12)):
        words[..., -1] = tokenizer.eos_token_id
        labels, ids = words.masked_fill(torch.arange(12) < 5, -100).flatten(1), words.flatten(1)
        positions = (torch.arange(36) if broken else torch.arange(36) % 12).expand(2, -1)
        model(input_ids=ids, labels=labels, position_ids=positions).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@named_by(None, "github.com/helicalAI/helical/pull/405")
def lora_on_uncalled_module(broken):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Embedding(WORDS, 16), layer, nn.Flatten(), nn.Linear(160, CLASSES))
    lora = LoraConfig(target_modules=["out_proj" if broken else "self_attn", "linear1"])
    train(get_peft_model(model, lora), batches(sentences(160)))


@named_by(None, "github.com/MIC-DKFZ/nnUNet/issues/197")
def resume_with_longer_schedule(broken):
    def rate(step):
        return 1 - step / 40 if step < 40 else 1 - step / 80 if broken else 0.02

    scheduled(lambda optimizer: LambdaLR(optimizer, rate))
