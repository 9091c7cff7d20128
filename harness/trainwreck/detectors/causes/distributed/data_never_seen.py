"""**What it checks.** Between them the ranks get the whole data set in each epoch. The recorder reads how often each
rank's loader is split, and into how many parts. It also compares a checksum of the ranks' data sets, since
accelerate and Trainer split what they are given on the understanding that it is the same on every rank.

**Why it hurts.** Data that is split twice over N ranks leaves one Nth of the rows in an epoch. The loss looks as
good as ever, or better. Unless the first split is shuffled anew, the same rows are lost in every epoch.

**Known false alarms.** Ranks that each make random rows of their own. It does not see a split in a sampler or a data
set class of your own that has no `num_replicas`, nor one in a stream that only rank 0 reads.

**Fix.** Split once. Give `accelerator.prepare` or Trainer the whole data set, with no `DistributedSampler`, or keep
a loader that you split yourself out of `prepare`.
"""

import math
from dataclasses import asdict

from trainwreck.detectors.base import Fault, NotApplicable, NotChecked, RunView, detector, lines
from trainwreck.run.measurements.data import Loader
from trainwreck.run.records.settings import Settings


@detector(Settings, Loader, at="trainer, loader")
def check(run: RunView) -> Fault | None:
    ranks = run.settings["world_size"]
    if ranks < 2:
        raise NotApplicable("It needs two ranks or more.")
    loaders = run.events_of(Loader)
    if not loaders:
        raise NotChecked(
            "The batches could not be traced to a DataLoader.", "Draw them from a torch DataLoader."
        )
    step, splits = loaders[0].step, loaders[0].splits
    if not splits:
        raise NotChecked(
            "It was not seen how the data is split over the ranks.",
            "Split it with a DistributedSampler, or with accelerator.prepare.",
        )
    parts = math.prod(split.parts for split in splits)
    if parts > ranks:
        chain = ", and again by ".join(f"{split.by} into {split.parts:,}" for split in reversed(splits))
        message = lines(
            f"The {ranks:,} ranks together get only {ranks / parts:.0%} of the data in an epoch.",
            f"It is split by {chain}.",
        )
        fix = f"Set the number of parts in {splits[0].by} to the number of ranks."
        if len(splits) > 1:
            fix = f"Remove the {splits[-1].by}, or keep that loader out of accelerator.prepare."
        return Fault(
            "error", message, fix, step, {"share_seen": ranks / parts, "splits": list(map(asdict, splits))}
        )

    lengths, digests = {one.rows for one in loaders} - {None}, {one.digest for one in loaders} - {None}
    if max(len(lengths), len(digests)) < 2 or not any(split.by_accelerate for split in splits):
        return None
    message = lines(
        "The ranks hold different rows, or the same in another order, and accelerate splits them as one data set.",
        f"Each rank trains on 1/{parts:,} of what it holds. If that is already its own shard, "
        f"{1 - 1 / parts:.0%} of the data is never seen.",
    )
    fix = (
        "Give every rank the whole data set, shuffled with the same seed, and leave the split to accelerate."
    )
    return Fault("warning", message, fix, step, {"splits": list(map(asdict, splits))})
