"""**What it checks.** Data-parallel ranks get different batches. Each rank records a checksum of its first batch in
each of the first steps, and the checksums are compared afterwards. So are those of the first batches that a
DataLoader's workers draw from a stream.

**Why it hurts.** The average of equal gradients is that gradient. The extra devices add nothing: the batch is one
rank's, and an epoch takes as many steps as on one device.

**Known false alarms.** Tensor or pipeline parallelism inside DDP, FSDP or DeepSpeed, whose ranks share a batch on
purpose. Only all ranks sharing one is reported. Ranks that each shuffle the whole data set with a seed of their own
get different batches, and are not reported.

**Fix.** Give the DataLoader a `DistributedSampler`, or pass it through `accelerator.prepare`. Split a stream by
rank, and add the rank to the seed of a loop that draws its own batches. An `IterableDataset` must split itself
by `torch.utils.data.get_worker_info()`.
"""

from collections import defaultdict

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.evidence import require_ranks
from trainwreck.detectors.wording import listed
from trainwreck.run.measurements.data import RankBatch
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.settings import Settings

FIRST_BATCHES = 4  # that are sampled in a row


@detector(Settings, RankBatch, Batch, at="trainer, loader")
def check(run: RunView) -> Fault | None:
    streamed = [one for one in run.on_first_rank(Batch) if one.phase == "train"]
    streamed = [
        one for one in streamed if (one.details.get("workers") or 0) > 1 and one.rows is None and one.digest
    ]
    if fault := _same_from_each_worker(streamed):
        return fault
    if streamed and run.settings["world_size"] < 2:
        return None
    require_ranks(run)
    digests = defaultdict(list)
    for event in run.events_of(RankBatch):
        if not event.data_parallel:
            raise NotApplicable(
                "The model is not called through DDP, FSDP or DeepSpeed, so its ranks may share a batch."
            )
        digests[event.step].append(event.digest)
    steps = [step for step, found in digests.items() if len(found) == len(run.ranks)]
    if not steps:
        raise NotChecked("No batch was seen on every rank.", "Draw the batches from a torch DataLoader.")
    if any(len(set(digests[step])) > 1 for step in steps):
        return None
    if len(steps) > 1 and len({digests[step][0] for step in steps}) == 1:
        raise NotChecked(
            "The checksum, which covers a sample of the inputs, is the same at every step too.",
            "Compare a batch from each rank yourself.",
        )
    message = lines(
        f"All {len(run.ranks):,} ranks got the same batch at {listed('step', steps)}.",
        "They compute the same gradient, so the run learns no faster than one rank would.",
    )
    fix = "Give the DataLoader a DistributedSampler, pass it through accelerator.prepare, or split the stream by rank."
    return Fault("warning", message, fix, steps[0], {"steps": steps})


def _same_from_each_worker(batches: list[Batch]) -> Fault | None:
    """The workers take turns, so the first round of batches has one from each."""
    workers = int(batches[0].details["workers"] or 0) if batches else 0
    first = list({one.details["draw"]: one.digest for one in batches}.values())[: min(workers, FIRST_BATCHES)]
    if len(first) < 2 or len(set(first)) > 1 or len({one.digest for one in batches}) == 1:
        return None
    message = lines(
        f"Each of the DataLoader's {workers} workers yields the same batches: the first {len(first)} are equal.",
        f"So every batch is trained on {workers} times in a row.",
    )
    fix = "In __iter__, keep only this worker's share, by torch.utils.data.get_worker_info(). Or use num_workers=0."
    return Fault(
        "warning", message, fix, batches[0].step, {"workers": workers}, setting="num_workers", family="data"
    )
