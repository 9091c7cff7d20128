"""**What it checks.** The token that a model is taught to end with is one that `generate` stops on. At the first steps,
it compares the last supervised tokens of the texts with `generation_config.eos_token_id`. In any script, trained or
not, it also looks for replies that go on after the chat template's end-of-turn token or the tokenizer's `eos_token`.

**Why it hurts.** The model ends its answer as it was taught, and generation carries on to the length limit. The token
is hidden when the reply is decoded, so it looks as if the model had not learnt to stop.

**Known false alarms.** A stop token that is given only to a server or a later script. A script that sets it after
training is cleared when it saves or generates, which `trainwreck check` does not wait for. A model that was built from
a config with another end-of-sequence id than its tokenizer's gets a note, until a reply overruns.

**Fix.** Add the token's id to `model.generation_config.eos_token_id`, and save that. Under a Trainer it is enough to
make it the tokenizer's `eos_token`.
"""

from dataclasses import asdict

from trainwreck.detectors.base import Fault, RunView, detector, lines
from trainwreck.detectors.wording import listed
from trainwreck.run.measurements.generation import Generation, TextEndings
from trainwreck.run.measurements.weights import Save
from trainwreck.run.records.batch import SpecialToken

MIN_TEXTS, MIN_SHARE = 2, 0.6


@detector(TextEndings, Generation, Save, needs_step=False, at="generate, model, tokenizer", sure="at-the-end")
def check(run: RunView) -> Fault | None:
    calls = [call for call in run.events_of(Generation) if call.overran is not None]
    if not calls:
        run.require(TextEndings, "No causal model was seen with its tokenizer and labels.")
    overrun = next((call for call in calls if _overran(call)), None)
    return _taught(run, overrun) or (_seen(overrun) if overrun else None)


def _overran(found: Generation) -> bool:
    return 2 * (found.overran or 0) >= found.replies and not found.own_stopping


def _taught(run: RunView, overrun: Generation | None) -> Fault | None:
    events = run.events_of(TextEndings)
    if not events:
        return None
    found = max(events, key=lambda event: event.texts)
    token = found.token
    if token is None or found.ended < max(MIN_TEXTS, MIN_SHARE * found.texts):
        return None
    stops_later = any(token.id in save.stop_ids for save in run.events_of(Save)) or any(
        token.id in call.stop_ids or call.own_stopping for call in run.events_of(Generation)
    )
    if stops_later and not overrun:
        return None
    message = lines(
        f"The model is taught to end with {token.text} (id {token.id}), but {_stops(found)}.",
        f"{found.ended:,} of the first {found.texts:,} training texts end with that token.",
        _overrun_line(overrun) if overrun else None,
    )
    doubtful = found.is_eos and not found.pretrained and not overrun
    return Fault(
        "note" if doubtful else "warning",
        message,
        _fix(token),
        events[0].step,
        found.measurements() | asdict(token),
        setting="eos_token_id",
    )


def _seen(call: Generation) -> Fault | None:
    if (token := call.terminator) is None:
        return None
    message = lines(
        f"The model ends its turn with {token.text} (id {token.id}), but {_stops(call)}.",
        _overrun_line(call),
    )
    return Fault("warning", message, _fix(token), call.step, call.measurements(), setting="eos_token_id")


def _stops(found: Generation | TextEndings) -> str:
    ids = found.stop_ids
    return f"generate stops only on {listed('id', ids)}" if ids else "generate has no stop id"


def _overrun_line(found: Generation) -> str:
    return f"In a call of generate, {found.overran:,} of {found.replies:,} replies went on after it."


def _fix(token: SpecialToken) -> str:
    return f"Add {token.id} to model.generation_config.eos_token_id, and save the model with that config."
