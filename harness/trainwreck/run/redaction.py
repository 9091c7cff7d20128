"""A Run with nothing private left in it, for `diagnose --no-text`.

Single numbers, flags and fixed choices stay. Any other value stays only if its field has a mark such as `Public`, so
a field that is added to an event is hidden until someone has decided that it holds no text.
"""

import copy
import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal, get_args, get_origin

from trainwreck.run.model import Alarm, LabelledRun, Run, with_remarks
from trainwreck.run.samples import Batches, Sample, SampleColumns

HIDDEN = "[hidden]"
LEFT_OUT = "Its details may quote text, and are left out. They are in the report without --no-text."

# The settings whose value is one of a library's choices, the name of a class or a layer, or a list of figures.
_CHOICES = re.compile(
    r"attention|device|framework|loss_type|lr_scheduler_type|objective|optim|optimizer|packing_strategy|padding_side"
    r"|precision|step_unit|trainable|trainer|wrappers|first_checksum|param_groups\[\d+\]\.betas"
    r"|peft_config\.(peft_type|target_modules|modules_to_save)"
)
VERSION = re.compile(r"\d+\.\d+\.\d[\w.+]*")
_STANDARD_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_|(diffusion_)?pytorch_)?(model|config|tokenizer|vocab)(-\d+-of-\d+)?"
    r"(\.(safetensors|bin|index|json|fp16))+|checkpoint-\d+|The index of the shards"
)
_PLAIN_FAILURE = re.compile(r"[\w ]+")  # any other quotes an exception
_QUOTED = re.compile(r"""['"].*['"]""", re.DOTALL)


def without_text(labelled: LabelledRun) -> LabelledRun:
    """Tokens keep their losses, by which detectors judge."""
    run = labelled.run
    remarks = tuple(_QUOTED.sub(HIDDEN, remark) for remark in labelled.remarks)
    if run.saved:
        label = labelled.label if _STANDARD_FILE.fullmatch(labelled.label) else "saved model"
    elif run.ranks:
        label = labelled.label  # its model's class
    else:
        label = with_remarks("log", remarks)
    quoting = [part for part in run.failed_parts if not _PLAIN_FAILURE.fullmatch(run.blind_spots[part])]
    bare = replace(
        run,
        settings=_settings(run.settings),
        blind_spots={**run.blind_spots, **dict.fromkeys(quoting, "the recorder failed here")},
        events=tuple(map(_hidden, run.events)),
        batches=_BlankBatches(run.batches, keeps_losses=True),
    )
    alarms = tuple(map(_alarm, labelled.alarms))
    return replace(labelled, label=label, run=bare, alarms=alarms, remarks=remarks, script=None)


def without_tokens(run: Run) -> Run:
    """For the page, which then shows each sample's row and figures alone."""
    return replace(run, batches=_BlankBatches(run.batches, keeps_losses=False))


def file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def _hidden(value: Any, choices: frozenset[Any] = frozenset()) -> Any:
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str):
        return value if value in choices else HIDDEN
    if is_dataclass(value):
        blank = copy.copy(value)  # and not built anew, since its own checks are of the real values
        for field in fields(value):
            object.__setattr__(blank, field.name, _field(value, field.name, field.type))
        return blank
    if isinstance(value, list | tuple):  # numbers in a row may be token ids
        return type(value)(_hidden(item, choices) for item in value if not isinstance(item, int | float))
    return {} if isinstance(value, Mapping) else None


def _field(owner: Any, name: str, hint: Any) -> Any:
    value = getattr(owner, name)
    if value is None:
        return None
    match getattr(hint, "__metadata__", ()):
        case ["private"]:
            return None
        case ["public"]:
            return _kept(value)
        case ["source-file"]:  # a library's is given from where its package is installed
            return file_name(value) if getattr(owner, "is_users", True) else value
        case ["saved-file"]:
            return _saved_file(value) if isinstance(value, str) else list(map(_saved_file, value))
        case ["details"]:
            return {name: item for name, item in value.items() if isinstance(item, bool | int | float | None)}
        case ["settings"]:
            return _settings(value)
    return _hidden(value, _choices(hint))


def _kept(value: Any) -> Any:
    """The parts of a kept field that have fields of their own answer for themselves."""
    if isinstance(value, Mapping):
        return {name: _kept(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_kept, value))
    return _hidden(value) if is_dataclass(value) else value


@functools.cache
def _choices(hint: Any) -> frozenset[Any]:
    """The values of every `Literal` in a type."""
    parts = get_args(hint)
    return frozenset(parts) if get_origin(hint) is Literal else frozenset().union(*map(_choices, parts))


def _settings(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value if _CHOICES.fullmatch(name) or VERSION.fullmatch(str(value)) else _hidden(value)
        for name, value in values.items()
    }


def _saved_file(name: str) -> str:
    return name if _STANDARD_FILE.fullmatch(name) else HIDDEN


def _alarm(alarm: Alarm) -> Alarm:
    """It was worded during the run, with the text at hand."""
    location = alarm.location and (file_name(alarm.location[0]), alarm.location[1])
    place = alarm.step, alarm.rank
    return Alarm(alarm.said_at, alarm.detector, alarm.severity, LEFT_OUT, "", *place, {}, location, None)


@dataclass(frozen=True)
class _BlankBatches(Batches):
    batches: Batches
    keeps_losses: bool

    def steps(self) -> Sequence[int]:
        return self.batches.steps()

    def samples(self, step: int) -> Sequence[Sample]:
        return [self._blank(sample) for sample in self.batches.samples(step)]

    def columns(self, decoded: Collection[str]) -> Iterator[SampleColumns]:
        return (replace(batch, answers={}) for batch in self.batches.columns(()))

    def _blank(self, sample: Sample) -> Sample:
        tokens = [replace(token, id=0, text="") for token in sample.tokens if self.keeps_losses]
        return replace(_hidden(replace(sample, tokens=())), tokens=tokens)
