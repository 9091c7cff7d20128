"""A job is one start of a case's script. Its folder holds all that scoring needs."""

import json
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

PREPARE = "prepare"
LOG, OUTPUT, OUTCOME, RECORDING = "log.txt", "output", "outcome.json", "recording"
# Set where the user is online: the server and the arms are not, but a preparation may download.
MAY_DOWNLOAD = "TRAINWRECK_MAY_DOWNLOAD"
_TAIL_CHARACTERS, _REASON_CHARACTERS = 3000, 300


@dataclass(frozen=True)
class Job:
    """One seed of one arm, or the case's preparation where `arm` is None."""

    case: str
    script: Path
    folder: Path
    device: str
    time_limit: float
    fingerprint: str  # of all that decides how the training goes
    arm: str | None = None
    seed: int = 0
    ranks: int = 1
    wanted_gpus: int = 1
    downloads: tuple[str, ...] = ()
    is_checked: bool = False  # whether the script is then started again, as `trainwreck check` would
    is_check: bool = False
    tool: str | None = None  # another tool, in place of our recorder
    tool_file: Path | None = None  # where that tool is no installed one
    reference: "Job | None" = None  # a sound run, for a tool that learns from one

    @property
    def name(self) -> str:
        under = f", {self.tool}" if self.tool else ""
        return PREPARE if self.arm is None else f"{self.arm}, seed {self.seed}{under}"

    @property
    def argv(self) -> list[str]:
        if self.arm is None:
            return ["--prepare"]
        return [
            "--arm",
            self.arm,
            "--seed",
            str(self.seed),
            "--out",
            str(self.output),
            "--device",
            self.device,
        ]

    @property
    def check(self) -> "Job":
        return replace(self, folder=self.folder / "check", is_checked=False, is_check=True)

    @property
    def saw_training(self) -> bool:
        return self.recording.is_dir() and any(self.recording.rglob("*.events.jsonl"))

    @property
    def output(self) -> Path:
        return self.folder / OUTPUT

    @property
    def outcome(self) -> Path:
        return self.output / OUTCOME

    @property
    def recording(self) -> Path:
        return self.folder / RECORDING

    @property
    def log(self) -> Path:
        return self.folder / LOG

    @property
    def models(self) -> Path:
        """Where a preparation notes the revision of each download, once it has reached them all."""
        return self.folder / "models.json"


@dataclass(frozen=True)
class Receipt:
    """How a job ended. It is written last, so a job without one did not end."""

    fingerprint: str
    seconds: float
    cpu_seconds: float
    error: str | None = None

    def write(self, folder: Path) -> None:
        (folder / "receipt.json").write_text(json.dumps(asdict(self)), encoding="utf-8")


def read_receipt(folder: Path) -> Receipt | None:
    try:
        return Receipt(**json.loads((folder / "receipt.json").read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return None


def read_models(preparation: Job) -> dict[str, str] | None:
    try:
        return json.loads(preparation.models.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None


def explained(folder: Path, error: str, script: Path | None = None) -> str:
    ending = last_line(folder, script)
    return f"{error}; its log ends: {ending}" if ending else error


def last_line(folder: Path, script: Path | None = None) -> str:
    return log_tail(folder, script).rpartition("\n")[2][:_REASON_CHARACTERS]


def log_tail(folder: Path, script: Path | None = None) -> str:
    log = folder / LOG
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    return anonymous(text.strip(), folder, script)[-_TAIL_CHARACTERS:]


def anonymous(text: str, folder: Path, script: Path | None = None) -> str:
    """Results are passed around, so they name no folder of this machine."""
    places = {
        folder: "<run>",
        **({script.parent: "<case>"} if script else {}),
        Path(__file__).resolve().parents[1]: "<trainwreck>",
        Path(sys.prefix): "<python>",
        Path(sys.base_prefix): "<python>",
        Path.home(): "~",
    }
    for place, name in places.items():
        if place.name:  # not the root, which is the home of some containers
            text = text.replace(str(place), name)
    return text
