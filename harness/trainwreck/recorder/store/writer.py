"""Writes one run's events: its settings, its steps, its batches and its end."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trainwreck.recorder.batches.batch import Samples
from trainwreck.recorder.loop.step_state import StepState
from trainwreck.recorder.process import endings, watchdog
from trainwreck.recorder.process.heartbeat import Heartbeat
from trainwreck.recorder.process.job import job_name
from trainwreck.recorder.process.memory_use import MemoryGauge
from trainwreck.recorder.store.batch_priority import BatchPriority, oddness, summary
from trainwreck.recorder.store.files import ProcessFiles
from trainwreck.run import format
from trainwreck.run.literals import public_name
from trainwreck.run.records.base import Record
from trainwreck.run.records.progress import Begin, Layers, Log, Step

LAYER_RECORDS_PER_DOUBLING = 128
_NO_SAMPLES = np.zeros(0, format.SAMPLE)


def place_in_job() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def records_layers(nth_step: int) -> bool:
    """Every step at first, then ever more sparsely."""
    return nth_step % 2 ** max(int(math.log2(nth_step / LAYER_RECORDS_PER_DOUBLING)), 0) == 0


class RunWriter:
    def __init__(self, files: ProcessFiles, number: int, keep_text: bool) -> None:
        self.files, self._number, self._keep_text = files, number, keep_text
        self._priority = BatchPriority()
        self._memory = MemoryGauge(self.write)
        self.rank, world_size = place_in_job()
        job = job_name(world_size)
        self.write(Begin(rank=self.rank, world_size=world_size, job=job, time=time.time()))
        self.heartbeat = Heartbeat(self.write, keep_text)
        endings.install_hooks()
        watchdog.start()

    def write(self, event: Record) -> None:
        if isinstance(event, Log):
            event = replace(event, values={public_name(name): one for name, one in event.values.items()})
        self.files.event(format.to_record(event, self._number))

    def step(self, step: int, nth_step: int, step_state: StepState, figures: dict[str, Any]) -> None:
        kept = [micro.samples for micro in step_state.micro_batches if micro.samples is not None]
        samples = (
            kept[0].figures if len(kept) == 1 else np.concatenate([_NO_SAMPLES, *(s.figures for s in kept)])
        )
        packed = None
        if kept:
            odd = oddness(samples)
            priority = self._priority.of(figures["loss"], figures["grad_norm"], samples, odd)
            self.files.batch(self._batch_record(step, kept), priority)
            packed = format.pack(summary(samples, odd))
        events: list[Record] = [Step(step=step, samples=packed, **figures)]
        if (norms := step_state.norms) is not None and records_layers(nth_step):
            events.insert(0, Layers(step=step, norms=norms.by_layer(), largest=norms.largest()))
        self.files.event(*[format.to_record(event, self._number) for event in events])
        self.heartbeat.stepped(step)

    def about_to_feed(self, step: int, shape: list[int], samples: Samples) -> None:
        self.heartbeat.fed(step, torch.is_grad_enabled())
        memory = self._memory.in_use(step)
        self.files.last_batch({**self._batch_record(step, [samples]), "shape": shape, "memory": memory})

    def _batch_record(self, step: int, micro_batches: list[Samples]) -> dict[str, Any]:
        records = [
            {
                "samples": format.pack(samples.figures),
                "notes": samples.notes,
                "other_inputs": samples.other_inputs,
                "answers": samples.answers if self._keep_text else {},
                "tokens": format.pack(samples.tokens) if self._keep_text else None,
            }
            for samples in micro_batches
        ]
        return {"run": self._number, "step": step, "micro_batches": records}
