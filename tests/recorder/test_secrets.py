"""Made-up secrets of any shape, in every place that a string can come from, and none in a recording or a report."""

import json
import linecache
import random
import runpy
import string
import sys
from dataclasses import asdict

import pytest
import torch

import trainwreck
from trainwreck.recorder.process import places, stacks
from trainwreck.recorder.process.own_words import own_words
from trainwreck.run import format
from trainwreck.run.literals import code_lines, excerpt_lines, public_name
from trainwreck.run.measurements.context import LibraryWarning, Place
from trainwreck.run.recording import read_recording
from trainwreck.run.records.pauses import Frame, Pause
from trainwreck.run.records.progress import BlindSpot
from watching import record

ALPHABETS = (
    string.ascii_lowercase,
    string.ascii_uppercase,
    string.digits[1:],
    string.hexdigits,
    string.ascii_letters + string.digits + "_-+.=",
    string.ascii_lowercase + " ",
    string.ascii_letters + "!$&*(),;<>[]^|~",
    "äöüßéжщюя密钥口令",
)
PIECE = 7  # characters of a secret in a row that count as a leak


class Secrets:
    """As the values of `str.format_map`, gives a new secret for each field."""

    def __init__(self, seed):
        self.random, self.made = random.Random(seed), []

    def __getitem__(self, kind):
        alphabet = self.random.choice(ALPHABETS[:5] if kind == "word" else ALPHABETS)
        alphabet = string.digits[1:] if kind == "number" else alphabet
        self.made.append("".join(self.random.choices(alphabet, k=self.random.randint(10, 48))))
        return self.made[-1]

    def found_in(self, text):
        def leaks(secret):
            pieces = [secret[at : at + PIECE] for at in range(len(secret) - PIECE + 1)]
            return any(piece in text or json.dumps(piece)[1:-1] in text for piece in pieces)

        return list(filter(leaks, self.made))


def every_form(path):
    diagnosis = trainwreck.diagnose(path)
    forms = [repr(diagnosis), json.dumps(diagnosis.to_dict()), diagnosis.to_markdown(), diagnosis.to_html()]
    return "\n".join(forms)


def stored_in(folder):
    return "\n".join(f"{path.name} {path.read_text()}" for path in folder.rglob("*") if path.is_file())


STATEMENTS = [
    'call("{any}", lr=1e-3)',
    "call(b'{word}', r'{any}\\'{any}', lr=1e-3)  # {any} ' {any}",
    "call(f\"{any}{{x!r:>{{n}}}}{{d['{word}']}}{any}\", lr=1e-3)",
    'call("""{any}\n{any}, {word}=1\n# {any} " \'\n{any}""" \'{any}\', lr=1e-3)',
    "call(rf'''{any}\n{{x}}{any}\n''',\n  # {any}\n  lr=1e-3)",
    'call("{any}\\\n{any}", lr=1e-3)',
    "call({number}, 0x{number}, lr=1e-3)",
    'call("{any}' + "-" * 200 + '{any}",\n  lr=1e-3)',
    'def f():\n\t"""{any}\n\n\t{any}\n\t"""\n\treturn call(u"{any}", lr=1e-3)',
]


@pytest.mark.parametrize("seed", range(20))
def test_source_keeps_its_code_and_none_of_its_text(seed):
    secrets = Secrets(seed)
    statements = [one.format_map(secrets) for one in secrets.random.sample(STATEMENTS, len(STATEMENTS))]
    source = "\n".join(statements)
    code = code_lines(source)
    assert not secrets.found_in("\n".join(code))
    assert ["lr=1e-3)" in line for line in code] == ["lr=1e-3)" in line for line in source.split("\n")]
    assert excerpt_lines(code) == code
    for statement in statements:  # as release 0.1.0 stored a call, or its first lines
        lines = [line.strip()[:200] for line in statement.split("\n")]
        assert not any(secrets.found_in("\n".join(excerpt_lines(lines[:end]))) for end in range(1, 6))


def test_the_libraries_own_choices_stay():
    line = 'load("me/model", dtype="bfloat16", max_length=131072, tokens=10_000_000, lr=2.5e-05)  # why'
    assert code_lines(line) == [line.replace("me/model", "...").removesuffix("  # why")]


@pytest.mark.parametrize(
    "source",
    ["!export KEY={word}\ntrain()", "%env KEY {word}", "key: {word} x\n- a", "a = '{any}", '"""{any}'],
)
def test_nothing_is_kept_of_what_is_not_python(source):
    assert code_lines(source.format_map(Secrets(0))) == []


def test_a_notebooks_cell_and_a_stalled_line(monkeypatch):
    secrets = Secrets(0)
    cell = 'key = """\n{any}\n"""\nseen = look("{any}", lr=0.1)  # {any}\n'.format_map(secrets)
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(cell), None, cell.splitlines(True), "<cell-1>"))

    def look(*_, **__):
        frame = sys._getframe(1)
        return places.of_frame("step", frame, True), stacks.described(frame, 0, True)[-1]

    exec(compile(cell, "<cell-1>", "exec"), variables := {"look": look})
    place, frame = variables["seen"]
    assert place.source == [frame.source] == ['seen = look("...", lr=0.1)']
    assert place.arguments == {"lr": 4}


@pytest.mark.parametrize("seed", range(20))
def test_a_warning_keeps_the_librarys_words_and_figures(seed):
    secrets = Secrets(seed)
    shapes = "Using a target size (torch.Size([8, 1])) that is different to the input size"
    message = f"{shapes} {secrets['any']} This will likely lead to postgres://{secrets['word']}@host"
    kept = own_words(message, (torch.nn.functional.__file__,))
    assert kept == f"{shapes} ... This will likely lead to ..."


@pytest.mark.parametrize(
    ("name", "public"),
    [
        ("postgresql://me:p@ss/word@db.invalid/runs", "postgresql://db.invalid/runs"),
        ("eval_https://host.invalid/a.json?sig=abc&x=1", "eval_https://host.invalid/a.json"),
        ("me:password@db.invalid", "db.invalid"),
        ("eval/pass@1", "eval/pass@1"),
        ("meta/model-7b run #3", "meta/model-7b run #3"),
    ],
)
def test_a_name_loses_a_urls_credentials(name, public):
    assert public_name(name) == public


SCRIPT = '''
import enum, logging, os, warnings, torch, transformers
from recorder import tiny

class Keys(enum.Enum):
    ours = "{any}"

class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        if self.state.global_step == 7:
            self.log({{"https://me:{word}@db.invalid/runs": 1.0}})
            raise ValueError("{any}", os.environ["MY_KEY"])
        loss = model(**inputs).loss + 0.5 * len("{any}")  # {any}
        return loss

def train(out):
    logging.getLogger("transformers").warning("logged in with %s", "{any}")
    warnings.warn("{any}")
    model = tiny.causal()
    model.train = lambda mode=True, key="{any}": torch.nn.Module.train(model, mode)
    model.config.api_key, model.config.keys = "{any}", {{"{word}": 1}}
    model.config.name_or_path, model.config.key = "https://{word}@hub.invalid/model", ["{any}"]
    model.config.from_dict(model.config.to_dict() | {{"rope_parameters": {{"rope_type": "default", "{word}": 1}}}})
    arguments = transformers.TrainingArguments(
        out, max_steps=10, learning_rate=0.0, save_strategy="no", report_to=[], use_cpu=True,  # {any}
        hub_token="{any}", run_name="postgresql://me:{word}@db.invalid/runs",
        hub_revision=f"""{any}
        {word}=1, {{out}}""",
    )
    arguments.key = Keys.ours
    weights = [{{"params": model.parameters(), "key": "{any}", "keys": {{"{word}": 1}}}}]
    optimizer = torch.optim.SGD(weights, lr=0.0 * {number})
    data, collate = tiny.tokenized(tiny.texts(80)), tiny.loader().collate_fn
    Trainer(model, arguments, collate, data, optimizers=(optimizer, None)).train()  # {any}
'''


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
def test_no_secret_of_a_script_reaches_its_recording_or_a_report(seed, tmp_path, monkeypatch):
    secrets = Secrets(seed)
    (script := tmp_path / "train.py").write_text(SCRIPT.format_map(secrets), encoding="utf-8")
    monkeypatch.setenv("MY_KEY", secrets["any"])
    monkeypatch.setattr(sys, "argv", [str(script), "--key", secrets["any"]])

    def train():
        with pytest.raises(ValueError, match=r"^\("):
            runpy.run_path(str(script))["train"](str(tmp_path / secrets["word"]))

    run = record(train, tmp_path / "recording")
    assert any("Unrecognized keys" in one.message for one in run.events_of(LibraryWarning))
    report = every_form(tmp_path / "recording")
    assert "At: train.py:" in report
    assert any('learning_rate=0.0, save_strategy="no"' in "".join(one.source) for one in run.events_of(Place))
    assert not secrets.found_in(stored_in(tmp_path / "recording"))
    assert not secrets.found_in(report)


def test_a_report_shows_no_secret_that_the_first_release_stored(tmp_path):
    secrets = Secrets(0)
    line, stalled = (one.format_map(secrets) for one in ('SGD("{any}", lr=0.0)  # {any}', "post('{any}')"))
    warning = f"The optimizer of {secrets['any']} has a parameter group with duplicate parameters {'.' * 300}"
    frame = Frame(file="a.py", line=3, function="f", is_users=True, took_step=False, source=stalled)
    figures = dict.fromkeys(("time", "cpu_share", "bytes_per_second", "longest_step_seconds"), 0.0)
    figures |= {"seconds": 900.0, "still_seconds": 900.0, "usual_step_seconds": 0.1, "passes": 0}
    events = [
        Place(step=1, role="optimizer", file="a.py", line=1, arguments={"lr": 1}, source=[line]),
        LibraryWarning(step=1, library="torch", message=warning),
        Pause(step=3, with_gradients=True, in_eval_mode=False, in_loop=True, stack=[frame], **figures),
        BlindSpot(part="trl", why=f"it is not understood (OSError('{secrets['any']}'))", failed=True),
    ]
    alarm = {"run": 0, "said_at": 2, "detector": "not-frozen", "severity": "error", "fix": "", "step": 1}
    alarm |= {"rank": 0, "location": ["a.py", 1], "setting": None, "source": line}
    alarm |= {
        "message": f"At a.py:3:  {stalled}\ntorch warned: {warning[:240]}...",
        "evidence": {"a": [warning]},
    }

    def train():
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    record(train, tmp_path)
    (path,) = tmp_path.glob("*.events.jsonl")
    with path.open("ab") as file:
        for stored in ({"event": event.kind, "run": 0, **asdict(event)} for event in events):
            stored = {name: value for name, value in stored.items() if name not in ("own_words", "rank")}
            file.write(format.to_line(stored))
    path.with_name(path.name.replace(".events.jsonl", ".alarms")).write_bytes(format.to_line(alarm))
    assert len(secrets.found_in(stored_in(tmp_path))) == len(secrets.made)

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRAINWRECK_STRICT")
        report = every_form(tmp_path)
    assert not secrets.found_in(report + repr(read_recording(tmp_path)[0].events))
    for kept in ('SGD("...", lr=0.0)', 'post("...")', "library-warning", "stall", "(OSError)"):
        assert kept in report


@pytest.mark.parametrize("kind", ["console", "table", "lines"])
def test_a_report_shows_no_secret_of_a_log(kind, tmp_path):
    secrets = Secrets(0)
    url = f"https://me:{secrets['word']}@db.invalid/runs"
    noise = "export KEY={any}\n{{'token': '{any}', 'port': 1}}\nValueError: loss of {any}\n".format_map(
        secrets
    )
    losses = [(step, 3 - step / 20 if step < 25 else "nan") for step in range(1, 30)]
    text = {
        "console": noise.join(
            f"{{'loss': {loss}, 'epoch': {step}, 'run': '{url}'}}\n" for step, loss in losses
        ),
        "lines": noise.join(f"{url} step {step}, loss {loss}\n" for step, loss in losses),
        "table": "run,step,loss\n"
        + "".join(f"{url},{step},{f'x{secrets.made[0]}' if step == 9 else loss}\n" for step, loss in losses),
    }[kind]
    (log := tmp_path / "train.log").write_text(text, encoding="utf-8")
    report = every_form(log)
    assert "nonfinite" in report
    assert not secrets.found_in(report)
