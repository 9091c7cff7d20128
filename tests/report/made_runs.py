"""Runs built in memory, with a spike whose batch was kept."""

import re
from dataclasses import dataclass

import numpy as np

from trainwreck.detectors.judge import Finding
from trainwreck.run.format import STEP_SAMPLE
from trainwreck.run.model import Ending, LayerGradients, Rank, Run, Series
from trainwreck.run.samples import Batches, Sample, Token

SPIKE = 120
JUNK_ROW = 412
PROMPT = "### Question: Which way does the river run? ### Answer:"
ANSWER = " It runs from the northern hills to the sea, past two mills and a ferry.</s>"
JUNK = " qzx 0x7f3a vvkj </script><script>window.hacked=1</script> \x1b[2J\u202e <img src=x> zzq"


@dataclass
class KeptBatches(Batches):
    kept: dict

    def steps(self):
        return sorted(self.kept)

    def samples(self, step):
        return self.kept.get(step, ())


def tokens_of(text, loss):
    """A token for each word. Without a loss they are not supervised."""
    return [Token(len(word), word, loss is not None, loss) for word in re.findall(r"\s*\S+", text)]


def sample_of(*parts, rank=0, row=None, share=None):
    """`parts` are pairs of a text and the loss of its tokens."""
    tokens = [token for text, loss in parts for token in tokens_of(text, loss)]
    losses = [token.loss for token in tokens if token.supervised]
    return Sample(
        rank=rank,
        micro_batch=0,
        row=row,
        row_note="the script packed the rows itself" if row is None else None,
        loss=float(np.mean(losses)) if losses else None,
        share=share,
        supervised_tokens=len(losses),
        length=len(tokens),
        text="".join(text for text, _ in parts),
        tokens=tokens,
    )


def ordinary_batch(ranks=(0, 1), repeats=1):
    return [
        sample_of((PROMPT, None), (ANSWER * repeats, 1.5), rank=rank, row=rank, share=0.1) for rank in ranks
    ]


def junk_batch():
    junk = sample_of((PROMPT, None), (" It runs", 1.0), (JUNK, 11.0), rank=1, row=JUNK_ROW, share=0.8)
    return [junk, *ordinary_batch()]


def falling_loss(steps, seed=0):
    noise = np.random.default_rng(seed).normal(1, 0.03, steps)
    return (1.2 + 2 * np.exp(-np.arange(steps) * 8 / steps)) * noise


def series(values, every=1):
    return Series.of(np.arange(1, len(values) + 1) * every, values)


def recorded_run(steps=200, spike=SPIKE, kept=None, layers=6):
    loss, norm = falling_loss(steps), falling_loss(steps, seed=1)
    if spike:
        loss[spike - 1], norm[spike - 1] = 9.0, 40.0
    if kept is None:
        kept = {1: ordinary_batch(), 60: ordinary_batch(ranks=[0])} | ({spike: junk_batch()} if spike else {})
    curves = {
        "loss": series(loss),
        "grad_norm": series(norm),
        "learning_rate": series(np.linspace(2e-4, 1e-6, steps)),
    }
    return Run(
        curves=curves,
        settings={"world_size": 2, "first_checksum": [0.0, 0.0]},
        ranks=tuple(Rank(rank, curves, np.zeros(0, STEP_SAMPLE), Ending("finished")) for rank in (0, 1)),
        layer_gradients=LayerGradients(
            tuple(f"model.layers.{n}" for n in range(layers)),
            curves["loss"].steps,
            np.outer(norm, np.geomspace(0.05, 0.8, layers)),
        ),
        batches=KeptBatches(kept),
    )


def finding(**changes):
    fields = {
        "detector": "eos-never-trained",
        "kind": "cause",
        "family": "labels",
        "severity": "error",
        "run": 0,
        "step": 1,
        "rank": None,
        "message": "No sample teaches the model to stop.\nThe pad token is the EOS token.",
        "evidence": {},
        "fix": "give the tokenizer its own pad token.",
    }
    return Finding(**fields | changes)
