"""Judges one job's recording while it grows, and prints each finding once."""

import contextlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from threading import Event, Lock, Thread

from trainwreck.analysis.alarms import as_alarm
from trainwreck.detectors import DETECTORS, stall, unfinished
from trainwreck.detectors.base import Detector
from trainwreck.detectors.judge import Finding, judge
from trainwreck.detectors.needs import UNFOLLOWED
from trainwreck.detectors.wording import sentence
from trainwreck.recorder.process.active import warn
from trainwreck.recorder.process.options import Options
from trainwreck.report.findings import finding_text
from trainwreck.report.text import plain
from trainwreck.run.model import Run
from trainwreck.run.recording.alarms import write_alarm
from trainwreck.run.recording.process import RankLog
from trainwreck.run.recording.reader import RecordingReader
from trainwreck.watching.own_files import OwnFiles
from trainwreck.watching.pace import Pace
from trainwreck.watching.relay import OnFinding, Relay

RECENT_STEPS = 5000  # keeps memory flat; `diagnose` reads every step
POLL_SECONDS, LONGEST_POLL_SECONDS = 0.5, 2.0
POLL_SHARE = 0.25  # of the time for which the latest run has lasted
LASTING_STEPS, LONGEST_WAIT = 8, 200  # an alarm has lasted if it already held a quarter of the run ago

RunKey = tuple[Path, int]  # the files of the run's first rank, and its number there
_said_by_second_judges: set[object] = set()  # one follows another over the same files


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") in ("0", "-1")


class LiveJudge:
    def __init__(
        self,
        options: Options,
        ignore: list[str],
        on_finding: OnFinding | None = None,
        is_second: bool = False,
        typed: str | None = None,
    ) -> None:
        """A second judge neither prints findings nor keeps them, since the command's own does."""
        self._typed = typed  # the user's command, for `Next:`
        self._relay, self._is_second = Relay(on_finding) if on_finding is not None else None, is_second
        self.found_error = False
        self._stopped_for: str | None = None  # the detector
        self.saw_training = False
        self.speaks = True  # False where all its runs are left to a fellow rank's watcher
        self._files = OwnFiles(Path(options.out), options.watcher)
        self._fellows: set[Path] = set()
        self._reader = RecordingReader(Path(options.out), recent_steps=RECENT_STEPS)
        self._detectors = [detector for detector in DETECTORS if detector.name not in ignore]
        self._stop_file = Path(options.stop_file) if options.stop_file else None
        self._paces: defaultdict[RunKey, Pace] = defaultdict(Pace)
        self._said: set[object] = _said_by_second_judges if is_second else set()
        self._asked_to_stop: set[tuple[RunKey, Path]] = set()
        self._done = Event()
        self._looking = Lock()
        self._process = os.getpid()
        self._broken = False
        self._latest_began: float | None = None

    def start(self) -> None:
        self._done = Event()
        Thread(target=self._keep_looking, args=(self._done,), name="trainwreck-judge", daemon=True).start()

    def finish(self) -> None:
        if os.getpid() == self._process:  # a fork leaves its runs to the process that began to watch
            self._done.set()
            self.look(running=False)
            if self._relay:
                self._relay.wait()
            if self._stopped_for:
                _say(f"stopped the run because of {self._stopped_for}, as --stop-on-error asks.")
                self._stopped_for = None

    def look(self, running: bool = True) -> None:
        with self._looking:
            try:
                for index, logs in enumerate([] if self._broken else self._runs()):
                    pace = self._paces[logs[0].stem, logs[0].number]
                    if not running or pace.is_due(logs, time.monotonic()):
                        began = time.thread_time()
                        self._judge(index, logs, running)
                        pace.judged(time.monotonic(), time.thread_time() - began)
            except Exception as error:
                self._broken = True
                warn(f"findings are no longer shown during the run: {error!r}")

    def _keep_looking(self, done: Event) -> None:
        while not done.wait(self._seconds_to_wait()):
            self.look()

    def _seconds_to_wait(self) -> float:
        """Each look costs a millisecond or two. They stay frequent where something is waiting to act on a finding."""
        if self._latest_began is None or self._stop_file or self._relay:
            return POLL_SECONDS
        return min(max(POLL_SHARE * (time.time() - self._latest_began), POLL_SECONDS), LONGEST_POLL_SECONDS)

    def _runs(self) -> list[list[RankLog]]:
        own = self._files.own()
        logs = self._reader.catch_up([*own, *self._fellows])
        fellows, left_to_others = self._files.fellows(logs)
        if fellows - self._fellows:
            logs = self._reader.catch_up(fellows - self._fellows)
        self._fellows = fellows
        runs = [run for run in self._reader.grouped(logs) if any(map(self._files.is_own, run))]
        ours = [run for run in runs if run[0].job not in left_to_others]
        self.saw_training, self.speaks = bool(runs), bool(ours) or not runs
        self._latest_began = max((run[0].time for run in ours), default=None)
        return ours

    def _judge(self, index: int, logs: list[RankLog], running: bool) -> None:
        run = self._reader.labelled(logs).run
        key = (logs[0].stem, logs[0].number)
        # The recorder itself warns of its own faults.
        if UNFOLLOWED in run.blind_spots and UNFOLLOWED not in run.failed_parts:
            why = " ".join([sentence(run.blind_spots[UNFOLLOWED]), run.remedies.get(UNFOLLOWED, "")]).strip()
            self._say_once((logs[0].stem, UNFOLLOWED), f"warning: cannot follow this run. {plain(why)}")
        for finding in self._findings(run, index, running):
            if not finding.is_alarm:
                continue
            again_at = finding.step if finding.detector == stall.check.name else None
            # A warning that turns into an error is said again.
            is_news = self._say_once(
                (key, finding.detector, again_at, finding.severity), finding_text(finding, self._typed)
            )
            self._said.add((key, finding.detector, again_at, "warning"))
            if is_news:
                if running and not self._is_second:
                    write_alarm(logs[0], as_alarm(finding, run.last_step))
                if self._relay:
                    self._relay.send(finding)
            if finding.severity == "error" and finding.detector != unfinished.check.name:
                self.found_error = True
                self._stop(key, logs[0].job, finding.detector, running)

    def _findings(self, run: Run, index: int, running: bool) -> Sequence[Finding]:
        if not running:
            return judge(run, index, self._detectors).findings
        # A step is judged once every rank has reported it, but a stall is of the step that one has not.
        reported = min(int(rank.curve("loss").steps.max(initial=0)) for rank in run.ranks)
        of_steps = [one for one in self._detectors if one not in (stall.check, unfinished.check)]
        of_pauses = [one for one in self._detectors if one is stall.check]
        return [
            *(_sure_findings(run, reported, index, of_steps) if reported else ()),
            *judge(run, index, of_pauses).findings,
        ]

    def _say_once(self, key: object, text: str) -> bool:
        if key in self._said:
            return False
        self._said.add(key)
        if not self._is_second:
            _say(text)
        return True

    def _stop(self, key: RunKey, job: str, detector: str, running: bool) -> None:
        """Each watcher is asked once for each run."""
        if not self._stop_file:
            return
        if (key, self._stop_file) not in self._asked_to_stop:
            if running:
                self._stopped_for = detector
                _say("stopping the run at the end of this step, as --stop-on-error asks.")
            else:
                _say(f"the run is over, and fails because of {detector}, as --stop-on-error asks.")
        for path in (*(self._files.stop_files(job) if running else ()), self._stop_file):
            if (key, path) not in self._asked_to_stop:
                self._asked_to_stop.add((key, path))
                path.touch()


def _sure_findings(run: Run, step: int, index: int, detectors: Sequence[Detector]) -> list[Finding]:
    """What is printed stays in the final report, so it must be something that later steps will not take back."""
    found = judge(run.until(step), index, [one for one in detectors if one.sure != "at-the-end"]).findings
    alarms = {finding.detector for finding in found if finding.is_alarm}
    doubtful = [one for one in detectors if one.sure == "once-it-lasts" and one.name in alarms]
    earlier = step - max(LASTING_STEPS, min(step // 4, LONGEST_WAIT))
    lasted = judge(run.until(earlier), index, doubtful).findings if doubtful and earlier > 0 else ()
    unsure = {one.name for one in doubtful} - {finding.detector for finding in lasted if finding.is_alarm}
    return [finding for finding in found if finding.detector not in unsure]


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed stderr must not keep the run from stopping
        print(f"\ntrainwreck: {text}\n", file=sys.stderr, flush=True)
