"""A diagnosis to paste into a bug report, with the versions and settings of its runs."""

import platform
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainwreck.analysis.diagnosis import Diagnosis, RunVerdict, numbered
from trainwreck.analysis.settings import at_default, settings_of
from trainwreck.report.diagnosis_text import diagnosis_text, run_name, verdict_sentence
from trainwreck.report.show.summary import summarise, summary_text
from trainwreck.report.style import Style
from trainwreck.report.table import setting_text
from trainwreck.report.text import plain
from trainwreck.report.unchecked import inapplicable
from trainwreck.run.model import LabelledRun, Run
from trainwreck.run.redaction import HIDDEN, VERSION
from trainwreck.run.saved.facts import SavedModel
from trainwreck.version import __version__

WIDTH = 100  # of a code block in a GitHub issue
MOST_RUNS = 8
# A recording holds every argument, for `compare`. A maintainer asks for these, even at their defaults.
_ASKED_FOR = re.compile(
    r"seed|device|precision|compiled|micro_batches|dropout|num_generations|max_completion_length|loss_type"
    r"|param_groups\[0\]\.(initial_lr|lr|betas|momentum|weight_decay)"
    r"|config\.(hidden_size|num_hidden_layers|tie_word_embeddings)"
    r"|peft_config\.(peft_type|r|lora_alpha|lora_dropout|target_modules|modules_to_save)"
)


def diagnosis_markdown(diagnosis: Diagnosis, labelled: Sequence[LabelledRun]) -> str:
    """All that comes from the user's files stands in code blocks, where it can neither link nor mention anyone."""
    blocks = [
        f"### trainwreck diagnosis\n\n**{diagnosis.verdict}:** {verdict_sentence(diagnosis)}",
        fenced(diagnosis_text(diagnosis, Style(width=WIDTH), counts=False)),
        *_folded_checks(diagnosis),
    ]
    runs = [one.run for one in labelled]
    if runs:
        summary = summarise(numbered(labelled), diagnosis)
        del summary["Findings"]
        blocks += ["#### Summary", fenced(summary_text(summary))]
    pairs = list(zip(diagnosis.runs, runs, strict=False))
    shown = sorted(pairs, key=lambda pair: pair[0].verdict != "findings")[:MOST_RUNS]
    for title, values_of in (("Versions", _versions), ("Settings", _settings)):
        sections = [_section(verdict, values_of(run), len(runs) > 1) for verdict, run in shown]
        if any(sections):
            blocks += [f"#### {title}", fenced("\n\n".join(filter(None, sections)))]
    if len(shown) < len(pairs):
        blocks.append(f"Versions and settings are those of {len(shown)} of the {len(pairs):,} runs.")
    if runs and not any(map(_versions, runs)):
        blocks.append(
            "These files do not tell the libraries' versions. Add the output of `transformers env`."
        )
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return "\n\n".join([*blocks, f"Diagnosed by trainwreck {__version__}, with {system}."])


def _folded_checks(diagnosis: Diagnosis) -> Iterator[str]:
    unseen = {entry.detector for entry in diagnosis.not_checked if entry.applicable}
    lists = {"passed": diagnosis.passed, "do not apply": inapplicable(diagnosis), "could not see": unseen}
    for outcome, names in lists.items():
        if names:
            listed = fenced(Style(width=WIDTH).fill(", ".join(sorted(names))))
            yield f"<details><summary>Checks that {outcome}: {len(names)}</summary>\n\n{listed}\n\n</details>"


def _section(verdict: RunVerdict, values: Mapping[str, Any], is_named: bool) -> str:
    lines = [plain(f"{name}: {setting_text(value)}") for name, value in sorted(values.items())]
    return "\n".join([f"# {run_name(verdict)}", *lines] if is_named and lines else lines)


def _versions(run: Run) -> dict[str, Any]:
    return {name: value for name, value in settings_of(run).items() if VERSION.fullmatch(str(value))}


def _settings(run: Run) -> dict[str, Any]:
    is_default = at_default(run)
    values = _of_model(run.saved) if run.saved else {}
    for name, value in settings_of(run).items():
        if name in run.settings or is_default.get(name) is False or _ASKED_FOR.fullmatch(name):
            values[name] = value
    values.pop("step_unit", None)  # our own
    return {name: value for name, value in values.items() if value not in (None, [], {}, HIDDEN)}


def _of_model(model: SavedModel) -> dict[str, Any]:
    return {
        "adapter": model.is_adapter,
        "tensors": dict(Counter(tensor.dtype for tensor in model.tensors)),
        "vocab_size": model.vocab_size,
        "tokenizer_size": model.tokenizer and model.tokenizer.size,
        "tie_word_embeddings": model.ties_embeddings,
        "eos_token_id": model.stop_ids,
    }


def fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"
