"""The many spellings of a log's figures, and the one name that each has in a Run."""

import re
from functools import lru_cache

_EVAL = ("eval", "validation", "val", "valid", "evaluation", "dev", "test")

# Where a log has several spellings with equally many records, the earlier one wins.
_SPELLINGS = {
    "loss": """loss train_loss training_loss tr_loss trn_loss loss_train loss_training loss_tr loss_trn trainloss
        trainingloss loss_step step_loss batch_loss total_loss lm_loss avr_loss avg_loss trl""",
    "eval_loss": """eval_loss validation_loss val_loss valid_loss evaluation_loss dev_loss test_loss loss_eval
        loss_validation loss_val loss_valid loss_evaluation loss_dev loss_test evalloss valloss validationloss tel""",
    "grad_norm": "grad_norm gradient_norm gradnorm gnorm total_norm global_grad_norm actor_grad_norm norm",
    "learning_rate": "learning_rate lr learningrate lr_pg0 actor_lr",
    "loss_scale": "loss_scale",
    "reward": """reward mean_reward reward_mean objective_rlhf_reward critic_score_mean critic_rewards_mean
        average_reward""",
    "step": """global_step trainer_global_step global_steps globalstep global_step_max_steps current_steps
        current_step step steps iteration iterations iter batch""",
    "epoch": "epoch epochs",
}
_KNOWN = {
    spelling: (name, order)
    for name, spellings in _SPELLINGS.items()
    for order, spelling in enumerate(spellings.split())
}
JUDGED = ("loss", "eval_loss", "reward", "grad_norm", "learning_rate")
_OF_A_SETTING = ("scale", "scaler", "weight", "coef", "coeff", "type", "best")
RUN_COLUMNS = frozenset({"run", "run_name", "run_id", "experiment"})
TAG_COLUMNS = frozenset({"tag", "metric", "key", "metric_name"})
_UNIT = re.compile(r"\s[(\[][^()\[\]]*[)\]]\s*$")
_PUNCTUATION = re.compile(r"[\W_]+")
_TRAIN_PREFIX = re.compile("^(?:train|training|tr|trn)_")


@lru_cache(maxsize=4096)
def spelling_of(raw: str) -> str:
    """`Training Loss (avg)` as `training_loss`."""
    return _PUNCTUATION.sub("_", _UNIT.sub("", raw.lower())).strip("_")


@lru_cache(maxsize=4096)
def canonical(raw: str) -> tuple[str, int]:
    """A figure's name in a Run, and how far down the list of that name's spellings this one is."""
    spelling = spelling_of(raw)
    known = _KNOWN.get(spelling) or _KNOWN.get(_TRAIN_PREFIX.sub("", spelling))
    return known or (re.sub("^eval/", "eval_", raw.strip().lower().removeprefix("train/")), 0)


def name_of(raw: str) -> str:
    return canonical(raw)[0]


def is_known(raw: str) -> bool:
    return name_of(raw) in _SPELLINGS


def is_evidence(raw: str) -> bool:
    """Whether a figure of this name makes a file a training log."""
    return name_of(raw) in JUDGED or is_loss(raw)


@lru_cache(maxsize=4096)
def is_loss(raw: str) -> bool:
    """A loss or a term of one, and no setting such as `loss_scale`."""
    words = set(spelling_of(raw).split("_"))
    return name_of(raw) in ("loss", "eval_loss") or ("loss" in words and words.isdisjoint(_OF_A_SETTING))


@lru_cache(maxsize=4096)
def is_evaluation(raw: str) -> bool:
    return name_of(raw) == "eval_loss" or not set(_EVAL).isdisjoint(spelling_of(raw).split("_"))


def split_run(raw: str) -> tuple[str, str]:
    """W&B's `my-run - train/loss` as its run and its figure. The run is empty for any other name."""
    run, _, figure = raw.rpartition(" - ")
    return run.strip(), figure
