"""Memory, and the end of a process as it is seen from outside."""

from trainwreck.run.records.base import Event, Fields, Public, Record


class Peak(Fields):
    place: Public[str]  # "host", or a device such as "cuda:0"
    bytes: int
    limit_bytes: int


class MemoryPeaks(Event, kind="memory"):
    """The most that the process has used so far. It is written as it grows, and after an exception."""

    peaks: list[Peak]


class Exit(Record):
    """`watch` adds this to each of its processes' files where the command has failed. It is of no one run."""

    status: int | None  # negative for a signal. Known only for the command's own process
    peak_bytes: int | None  # on the host, likewise
    out_of_memory_kills: int  # by the kernel, in the command's control group, while it ran
