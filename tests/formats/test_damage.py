"""With any one field of a recording removed or damaged: no traceback, no new alarm, and no pass that rests on it."""

import json
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from recorder import tiny
from trainwreck.analysis.diagnosis import diagnose_runs, read_runs
from trainwreck.analysis.inspection import inspect_runs
from trainwreck.detectors import DETECTORS
from trainwreck.errors import InputError
from trainwreck.report.diagnosis_text import diagnosis_text
from trainwreck.report.inspection_text import inspection_text
from trainwreck.report.page.document import render_page
from watching import record

SAMPLE = Path(__file__).with_name("recording-1")
HARMS = ("remove", "rename", "null", "retype", "alter")
# Format 1 has no checksums, so it cannot show a change that its recorder could have written.
FREE_NAMES = {("layers", "norms"), ("layers", "largest"), ("log", "values")}
LEFT_OUT_AT_WILL = {
    "step": {"grad_norm", "grad_norm_is_share", "learning_rate", "checksum", "samples", "loss"},
    "reach": {"checkpoint", "no_grad", "detached"},
    "generate": {"longer_references", "overran"},
    "load": {"inert"},
    "nan-origin": {"after"},
    "output-rows": {"name"},
}
NULL_AT_WILL = {
    *("file", "to_update", "rows", "digest", "fault", "peak_rate", "position", "advance", "repeated_at"),
    *(
        "in_file",
        "optimizer_state",
        "restored_rate",
        "scheduler_step",
        "saved_peak_rate",
        "checkpoint",
        "name",
    ),
}


@dataclass(frozen=True)
class Damage:
    kind: str  # of the line, or of its file
    keys: tuple
    harm: str
    file: Path = field(compare=False)
    line: int = field(compare=False)

    @property
    def shows_in_format_1(self):
        key = self.keys[-1]
        if self.harm == "retype" and self.kind != "settings":
            return True
        if self.harm == "alter" or (isinstance(key, int) and self.harm != "null"):
            return False
        if len(self.keys) > 1 and (self.kind, self.keys[0]) in FREE_NAMES:
            return self.harm == "null"
        if self.kind == "settings" and len(self.keys) > 1:
            return self.harm == "rename" and len(self.keys) == 2
        if self.harm == "null":
            return key not in NULL_AT_WILL
        if self.harm == "remove":
            return self.kind != "preference" and key not in LEFT_OUT_AT_WILL.get(self.kind, ())
        return key != "name"


def fields_in(value, keys=()):
    items = (
        value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    )
    for key, item in items:
        yield (*keys, key)
        yield from fields_in(item, (*keys, key))


def damages_to(folder, rng):
    """Each harm to each field of each kind of line, on a line drawn at random."""
    found = []
    for file in sorted(folder.rglob("*")):
        if file.suffix in (".jsonl", ".state", ".json") and file.name != "diagnosis.json":
            for number, line in enumerate(
                file.read_bytes().splitlines()[: 2 if file.suffix == ".state" else None]
            ):
                document = json.loads(line)
                kind = document.get("event", file.suffix)
                found += [
                    Damage(kind, keys, harm, file, number) for keys in fields_in(document) for harm in HARMS
                ]
    rng.shuffle(found)
    return list(dict.fromkeys(found))


def harmed(content, damage):
    lines = content.split(b"\n")
    holder = document = json.loads(lines[damage.line])
    *parents, key = damage.keys
    for parent in parents:
        holder = holder[parent]
    value = holder[key]
    if damage.harm in ("remove", "rename"):
        del holder[key]
        if damage.harm == "rename" and isinstance(key, str):
            holder[f"{key}_"] = value
    elif damage.harm == "null":
        holder[key] = None
    elif damage.harm == "retype":
        holder[key] = [[1]] if isinstance(value, str) or value is None else "damaged"
    else:
        holder[key] = (
            value[::-1] if isinstance(value, str) else int(not value) if type(value) is int else not value
        )
    if document == json.loads(lines[damage.line]):
        return None
    lines[damage.line] = (
        json.dumps(document, separators=(",", ":"))
        .encode()
        .rjust(len(lines[damage.line]) * (damage.kind == ".state"))
    )
    return b"\n".join(lines)


def alarms_in(diagnosis):
    return {finding.detector for finding in diagnosis.findings if finding.is_alarm}


def show(diagnosis, runs):
    json.dumps(diagnosis.to_dict(), allow_nan=False)
    diagnosis_text(diagnosis)
    render_page(diagnosis, runs, "damaged")
    try:
        inspection = inspect_runs(runs)
    except InputError:
        return
    json.dumps(inspection.to_dict(), allow_nan=False)
    inspection_text(inspection, top=2)


def check(folder, count, sealed, seed=0):
    sound = diagnose_runs(read_runs(folder))
    damages = damages_to(folder, random.Random(seed))[:count]
    for damage in damages:
        content = damage.file.read_bytes()
        if (changed := harmed(content, damage)) is None:
            continue
        damage.file.write_bytes(changed)
        try:
            labelled = read_runs(folder)
            diagnosis = diagnose_runs(labelled)
            show(diagnosis, [one.run for one in labelled])
        finally:
            damage.file.write_bytes(content)
        if sealed or damage.shows_in_format_1:
            needing = {one.name for one in DETECTORS if damage.kind in (kind.kind for kind in one.needs)}
            assert alarms_in(diagnosis) <= alarms_in(sound), damage
            assert not set(diagnosis.passed) & (needing | alarms_in(sound)), damage
            assert diagnosis.verdict != "clean" or damage.kind.startswith("."), damage
    return sound


def test_a_new_recording(tmp_path):
    def train():
        unfinished = tiny.tokenized(tiny.texts(64)).map(
            lambda row: {name: ids[:-1] for name, ids in row.items()}
        )
        trainer = tiny.trainer(rows=unfinished, output_dir=tmp_path / "model")
        trainer.train()
        trainer.save_model()
        trainer.model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2)

    record(train, tmp_path / "recording")
    assert alarms_in(check(tmp_path / "recording", 200, sealed=True)) == {"eos-never-trained"}


def test_other_spacing_is_no_damage(tmp_path):
    record(tiny.loop, tmp_path)
    before = diagnose_runs(read_runs(tmp_path))
    for file in tmp_path.rglob("*.jsonl"):
        file.write_text(
            "".join(f"{json.dumps(json.loads(line))}\n" for line in file.read_text().splitlines())
        )
    runs = read_runs(tmp_path)
    assert diagnose_runs(runs) == before
    assert inspect_runs([runs[0].run]).kept


def test_the_sample_of_format_1(tmp_path):
    assert check(Path(shutil.copytree(SAMPLE, tmp_path / "copy")), 120, sealed=False).passed


def test_the_released_cases(released_cases, tmp_path):
    for seed, folder in enumerate(released_cases):
        check(Path(shutil.copytree(folder, tmp_path / folder.name)), 10, sealed=False, seed=seed)


@pytest.mark.parametrize(
    ("case", "key", "detector"),
    [
        ("double-bos", "double_bos", "bos-misplaced"),
        ("double-bos", "stop_targets", "eos-never-trained"),
        ("mt5-exploding-grads", "norms", "oversized-logits"),
        ("mt5-fp16-overflow", "peak", "nan-origin"),
    ],
)
def test_a_renamed_key_leaves_its_detector_unchecked(case, key, detector, released_cases, tmp_path):
    for file in next(folder for folder in released_cases if folder.name == case).glob("*.jsonl"):
        (tmp_path / file.name).write_text(file.read_text().replace(f'"{key}"', '"renamed"'))
    diagnosis = diagnose_runs(read_runs(tmp_path))
    entry = next(entry for entry in diagnosis.not_checked if entry.detector == detector)
    assert entry.applicable
    assert "damaged" in entry.reason
