"""What is shown beside a finding: places in the user's code, and the libraries' own warnings."""

from trainwreck.run.records.base import Event, Private, Public, SourceFile
from trainwreck.run.records.call import Call


class Place(Event, derived_from=Call):
    """A call in the user's own code. No detector judges by it."""

    role: Public[str]  # what the call does: `optimizer`, `loader`, `backward`, `generate` and so on
    file: SourceFile[str]  # relative to the working directory, or else the name alone
    line: int
    arguments: Public[dict[str, int]]  # the line of each keyword argument
    # From `line` to the call's end, without strings and comments. None under --no-text.
    source: Private[list[str] | None]

    def as_stored(self) -> Call:
        where = {"file": self.file, "line": self.line, "keywords": self.arguments, "source": self.source}
        return Call(step=self.step, name=self.role, **where)  # type: ignore[arg-type]


class LibraryWarning(Event, stored_in=Call, parts=("warnings",)):
    """From `warnings.warn` or a logger, whether or not the script lets it be shown."""

    library: str
    message: str
    own_words: bool = False  # it holds nothing that the library filled in. Release 0.1.0 stored it whole


class WarningsHeard(Event, stored_in=Call, parts=("warnings",)):
    """Says that the libraries' warnings are being kept, which they are not under --no-text."""
