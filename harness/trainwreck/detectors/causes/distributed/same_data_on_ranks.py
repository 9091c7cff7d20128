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

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.detectors.evidence import by_whole_step, require_ranks
from trainwreck.detectors.wording import listed
from trainwreck.run.measurements.data import RankBatch
from trainwreck.run.records.batch import Batch
from trainwreck.run.records.settings import Settings

FIRST_BATCHES = 4  # that are sampled in a row


@detector(Settings, RankBatch, Batch, at="trainer, loader")
def check(run: RunView) -> Fault | None:
    unindexed = [one for one in run.on_first_rank(Batch) if one.phase == "train" and one.rows is None]
    streamed = [one for one in unindexed if (one.details.get("workers") or 0) > 1 and one.digest]
    if fault := _same_from_each_worker(streamed):
        return fault
    if streamed and run.settings["world_size"] < 2:
        return None
    require_ranks(run)
    batches = run.events_of(RankBatch)
    if not all(batch.data_parallel for batch in batches):
        raise NotApplicable(
            "The model is not called through DDP, FSDP or DeepSpeed, so its ranks may share a batch."
        )
    by_step = by_whole_step(batches, len(run.ranks))
    steps = list(by_step)
    if not steps:
        raise NotChecked("No batch was seen on every rank.", "Draw the batches from a torch DataLoader.")
    if any(one.digest != ranks[0].digest for ranks in by_step.values() for one in ranks):
        return None
    if len(steps) > 1 and len({ranks[0].digest for ranks in by_step.values()}) == 1:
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
