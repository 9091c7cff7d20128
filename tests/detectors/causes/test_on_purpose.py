"""Healthy runs that break a check's rule on purpose."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import CosineAnnealingLR

from detectors.causes.evaluations import Encoder
from detectors.causes.parts import (
    CLASSES,
    FEATURES,
    WORDS,
    batches,
    evaluate,
    folds,
    mlp,
    points,
    sentences,
    train,
)
from detectors.causes.updates import scheduled
from recorder import tiny
from watching import alarms, record


def augmentation_in_training_only():
    model, (inputs, classes) = mlp(), points(320)
    train(
        model, batches((inputs * (torch.rand_like(inputs) > 0.2) + 0.5 * torch.randn_like(inputs), classes))
    )
    evaluate(model.eval(), batches(points(64), 32))


def imbalanced_classes():
    inputs, classes = points(2240, noise=3.0)
    train(mlp(2), batches((inputs, ((classes == 0) & (torch.rand(2240) < 0.1)).long())))


def a_frozen_teacher_in_a_list():
    class Student(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.teacher = mlp(dropout=0.1), [mlp(dropout=0.1).eval()]

        def forward(self, inputs):
            with torch.no_grad():
                soft = self.teacher[0](inputs).softmax(1)
            return functional.kl_div(self.net(inputs).log_softmax(1), soft, reduction="batchmean")

    train(Student(), batches(points(160)), lambda loss, _: loss)


def pseudo_labels_that_start_late():
    model = mlp(dropout=0.2)
    optimizer = train(model, batches(points(160)))
    for inputs, _ in batches(points(160)):
        with torch.no_grad():
            guesses = model(inputs).argmax(1)
        train(model, [(inputs + 0.1 * torch.randn_like(inputs), guesses)], optimizer=optimizer)


def monte_carlo_dropout():
    model, (inputs, _) = mlp(dropout=0.2), points(32)
    train(model, batches(points(160)))
    with torch.no_grad():
        torch.stack([model(inputs) for _ in range(5)])


def renewed_batch_norm_statistics():
    model, loader = nn.Sequential(nn.BatchNorm1d(FEATURES), mlp()), batches(points(160))
    train(model, loader)
    torch.optim.swa_utils.update_bn(loader, model)


def stochastic_weight_averaging():
    model, loader = nn.Sequential(nn.BatchNorm1d(FEATURES), mlp()), batches(points(160))
    average = torch.optim.swa_utils.AveragedModel(model)
    train(model, loader, epochs=2, after=lambda: average.update_parameters(model))
    torch.optim.swa_utils.update_bn(loader, average)
    evaluate(average.eval(), batches(points(64)))


def accuracy_on_training_and_on_all_rows():
    model, (inputs, classes) = mlp(), points(200)
    training = batches((inputs[:160], classes[:160]))
    train(model, training)
    evaluate(model.eval(), training)
    evaluate(model, [(inputs, classes)])


def a_loss_over_all_pairs():
    def ranking(scores, targets):
        signs = (targets[:, None] - targets).sign()
        return ((scores - scores.T - signs) ** 2).mean()

    inputs, _ = points(160)
    train(mlp(1), batches((inputs, inputs[:, 0])), ranking)


def a_square_mask():
    inputs, _ = points(160)
    masks = (torch.rand(160, 16) < 0.7).float()
    train(mlp(1), batches((inputs, masks)), lambda out, mask: (out.square() * mask).mean())


def time_on_the_first_axis():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.lstm, self.head = (
                nn.Embedding(WORDS, 16),
                nn.LSTM(16, 16),
                nn.Linear(16, CLASSES),
            )

        def forward(self, ids):
            return self.head(self.lstm(self.words(ids))[0])

    columns = [(ids.T.contiguous(), classes) for ids, classes in batches(sentences(160))]
    train(Tagger(), columns, lambda out, classes: functional.cross_entropy(out[-1], classes))


def a_clip_that_allows_for_the_loss_scale():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs, targets in batches(points(160)):
        scaler.scale(200 * functional.cross_entropy(model(inputs), targets)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def a_schedule_in_epochs():
    scheduled(lambda optimizer: CosineAnnealingLR(optimizer, 4), each_step=False)


def an_average_kept_in_the_state_dict():
    model = mlp()
    average = copy.deepcopy(model)

    def update():
        state = average.state_dict()
        for name, value in model.state_dict().items():
            state[name].lerp_(value, 0.1)
        average.load_state_dict(state)

    train(model, batches(points(160)), after=update)


def few_shot_prompts():
    model, start, cue = tiny.causal(), [5, 6], [7, 8, 9]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for words in torch.randint(20, 384, (6, 4, 10)):
        ids = torch.tensor([[*start, *row[:6], *cue, *row[6:], 1] for row in words.tolist()])
        model(input_ids=ids, labels=ids.masked_fill(torch.arange(16) < 11, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for prompt in ([40, 41, *start, 30, *cue, 33, *start, 31, *cue, 50], [60, 61, 62]):
        model.eval().generate(torch.tensor([prompt]), max_new_tokens=2)


def a_straight_through_loss():
    def loss(logits, classes):
        soft = functional.cross_entropy(logits, classes)
        return (logits.argmax(1) != classes).float().mean() + soft - soft.detach()

    train(mlp(), batches(points(160)), loss)


def a_constant_and_a_running_total():
    totals = [torch.zeros(())]

    def loss(logits, classes):
        own = functional.cross_entropy(logits, classes) + 0.919
        totals[0] += own.detach()
        return own

    train(mlp(), batches(points(160)), loss)


def a_weak_signal():
    train(mlp(), batches(points(2080, noise=8.0)))


def a_policy_gradient_with_a_sparse_reward():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    for _ in range(130):
        logits = model(points(16)[0])
        actions = torch.distributions.Categorical(logits=logits).sample()
        rewards = (torch.rand(16) < 0.1).float()
        (functional.cross_entropy(logits, actions, reduction="none") * rewards).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def autocast_around_the_loop_with_no_cache():
    with torch.autocast("cpu", cache_enabled=False):
        train(mlp(), batches(points(160)))


def sampling_with_dropout_on():
    tiny.loop(model := tiny.causal(attention_dropout=0.3))
    prompts = tiny.tokenizer()(tiny.texts(3), return_tensors="pt", padding=True, padding_side="left")
    model.generate(**prompts, do_sample=True, min_new_tokens=5, max_new_tokens=5)


def a_contrastive_loss_whose_target_is_always_zero():
    def loss(embeddings, _):
        scores = embeddings @ torch.randn(5, CLASSES).T
        return functional.cross_entropy(scores, torch.zeros(len(scores), dtype=torch.long))

    train(mlp(), batches(points(320)), loss)


def a_ranker_whose_first_candidate_is_always_right():
    candidates = torch.randn(320, 3, FEATURES)
    candidates[:, 0] += 1
    model = nn.Sequential(mlp(1), nn.Flatten())
    train(model, batches((candidates, torch.zeros(320, dtype=torch.long))))


def labels_shifted_inside_both_loops():
    model, (inputs, classes), (new, labels) = mlp(), points(800, noise=0.5), points(128, noise=0.5)
    train(model, batches((inputs, classes + 1)), lambda logits, y: functional.cross_entropy(logits, y - 1))
    evaluate(model.eval(), batches((new, labels + 1), 32))


def the_base_model_evaluated_in_half_precision():
    model, (inputs, classes) = mlp(), points(64)
    base = copy.deepcopy(model).bfloat16()
    train(model, batches(points(640)))
    evaluate(base.eval(), batches((inputs.bfloat16(), classes), 32))


def decay_that_prunes_while_the_model_learns():
    model = mlp()
    train(
        model, batches(points(2240)), optimizer=torch.optim.Adam(model.parameters(), 1e-2, weight_decay=0.05)
    )


def a_head_that_starts_at_zero_on_a_sequence_first_layer():
    model = Encoder(transposes=True, pools_a_class_token=True)
    nn.init.zeros_(model.head.weight)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 4, 1))
    train(model, batches(sentences(160)), optimizer=optimizer, after=warm_up.step)


def all_rows_scored_after_training_with_a_weighted_sampler():
    model, (inputs, classes) = mlp(), points(400)
    sampler = torch.utils.data.WeightedRandomSampler(1 + 9 * (torch.rand(300) < 0.1), 900)
    train(model, batches((inputs[:300], classes[:300]), sampler=sampler))
    evaluate(model.eval(), batches((inputs[300:], classes[300:]), 32))
    evaluate(model, batches((inputs, classes), 32))


def an_adversarial_pass_that_is_thrown_away():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs, targets in batches(points(160)):
        functional.cross_entropy(model(inputs.requires_grad_()), targets).backward()
        optimizer.zero_grad()
        train(model, [(inputs.detach() + 0.05 * inputs.grad.sign(), targets)], optimizer=optimizer)


def a_larger_branch_whose_term_starts_late():
    model = nn.ModuleList([nn.Linear(FEATURES, CLASSES), nn.Sequential(nn.Linear(CLASSES, FEATURES), *mlp())])
    model.forward = lambda inputs: (first := model[0](inputs), model[1](first))

    def loss(outputs, targets):
        return functional.cross_entropy(outputs[0], targets) + 0 * functional.cross_entropy(
            outputs[1], targets
        )

    train(model, batches(points(320)), loss)


def layers_that_start_at_zero_and_wake_in_turn():
    model = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.Tanh(), *mlp())
    nn.init.zeros_(model[-1].weight)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 4, 1))
    train(model, batches(points(320)), optimizer=optimizer, after=warmup.step)


def several_heads_from_one_layer():
    inputs, classes = points(160)
    train(
        mlp(3 * CLASSES),
        batches((inputs, classes[:, None].repeat(1, 3))),
        lambda logits, targets: functional.cross_entropy(logits.view(-1, CLASSES, 3), targets),
    )


def validation_that_walks_forward_in_time():
    model, optimizer, periods = mlp(), None, [points(64) for _ in range(4)]
    for past, future in itertools.pairwise(periods):
        optimizer = train(model.train(), batches(past), epochs=2, optimizer=optimizer)
        evaluate(model.eval(), batches(future))


def folds_that_reset_one_model():
    model = mlp()
    initial, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 0.1)
    for taught, held_out in folds(points(192)):
        model.load_state_dict(initial)
        train(model.train(), batches(taught), epochs=2, optimizer=optimizer)
        evaluate(model.eval(), batches(held_out))


def tasks_in_turn_with_all_of_them_scored():
    model, optimizer, tasks = mlp(), None, [points(96) for _ in range(3)]
    for task in tasks:
        optimizer = train(model.train(), batches(task), epochs=2, optimizer=optimizer)
        for scored in tasks:
            evaluate(model.eval(), batches(scored))


def gradients_of_two_tasks_combined_in_place():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    loaders = [iter(batches(points(320))) for _ in range(2)]
    for _ in range(20):
        kept = []
        for inputs, targets in map(next, loaders):
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), targets).backward()
            kept.append([weight.grad.clone() for weight in model.parameters()])
        for weight, first, second in zip(model.parameters(), *kept, strict=True):
            weight.grad.data.copy_(first + second)
        optimizer.step()


def noise_added_for_privacy():
    model = mlp()

    def add_noise():
        for weight in model.parameters():
            weight.grad = weight.grad + 0.1 * torch.randn_like(weight)

    train(model, batches(points(320)), between=add_noise)


HEALTHY = [
    *(
        tasks_in_turn_with_all_of_them_scored,
        gradients_of_two_tasks_combined_in_place,
        noise_added_for_privacy,
    ),
    *(an_adversarial_pass_that_is_thrown_away, several_heads_from_one_layer),
    *(a_larger_branch_whose_term_starts_late, layers_that_start_at_zero_and_wake_in_turn),
    *(validation_that_walks_forward_in_time, folds_that_reset_one_model),
    a_head_that_starts_at_zero_on_a_sequence_first_layer,
    all_rows_scored_after_training_with_a_weighted_sampler,
    *(a_contrastive_loss_whose_target_is_always_zero, a_ranker_whose_first_candidate_is_always_right),
    *(labels_shifted_inside_both_loops, the_base_model_evaluated_in_half_precision),
    *(decay_that_prunes_while_the_model_learns, stochastic_weight_averaging),
    *(a_straight_through_loss, a_constant_and_a_running_total, a_weak_signal, sampling_with_dropout_on),
    *(a_policy_gradient_with_a_sparse_reward, autocast_around_the_loop_with_no_cache),
    *(
        augmentation_in_training_only,
        imbalanced_classes,
        a_frozen_teacher_in_a_list,
        pseudo_labels_that_start_late,
    ),
    *(monte_carlo_dropout, renewed_batch_norm_statistics, accuracy_on_training_and_on_all_rows),
    *(a_loss_over_all_pairs, a_square_mask, time_on_the_first_axis, a_clip_that_allows_for_the_loss_scale),
    *(a_schedule_in_epochs, an_average_kept_in_the_state_dict, few_shot_prompts),
]


@pytest.mark.parametrize("script", HEALTHY, ids=lambda script: script.__name__)
def test_no_cause_is_named(script, tmp_path):
    for seed in range(5):
        torch.manual_seed(seed)
        found = alarms(record(script, tmp_path / str(seed)))
        assert {name: one.message for name, one in found.items() if one.kind == "cause"} == {}
