"""The folder that takes a trial's writes on one node, and its removal."""

import contextlib
import fcntl
import os
import shutil
import stat
from pathlib import Path

PREFIX = "trainwreck-trial-"
_CACHES = (
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
    *("FLASHINFER_WORKSPACE_BASE", "VLLM_CACHE_ROOT"),
)


class Scratch:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.layers = root / "layers"
        self.lock = root / "lock"
        self.first_node_mark = root / "first-node"  # exists on the node where the trial was started
        self.overlay_mark = root / "overlay"  # exists only as seen from inside the overlay
        self.writable = root / "w"  # the part that the script's processes write to directly
        self.recording = self.writable / "recording"
        self.stop_file = self.writable / "stop"
        self.held = self.writable / "held"  # a line for each thing that was not sent
        self.copies = self.writable / "copies"
        self.temporary = self.writable / "tmp"

    @property
    def variables_for_programs(self) -> dict[str, str]:
        """Under the redirect, compilers and sockets need folders that they can really write to."""
        return {name: str(self.temporary / name.lower()) for name in _CACHES} | {
            "TMPDIR": str(self.temporary),
            # These two download from Rust, whose writes cannot be redirected.
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_ENABLE_HF_TRANSFER": "0",
        }

    def claim(self) -> None:
        """Make the folders if need be, and hold them."""
        self.root.mkdir(mode=0o700, exist_ok=True)
        if self.root.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self.root} belongs to another user")
        self.hold()
        for folder in (self.recording, self.copies, self.temporary):
            folder.mkdir(parents=True, exist_ok=True)

    def hold(self) -> None:
        """Mark the folders as in use, for as long as this process lives."""
        descriptor = os.open(self.lock, os.O_RDONLY | os.O_CREAT, 0o600)
        with contextlib.suppress(OSError):  # where locks do not work, nobody can take the folder either
            fcntl.flock(descriptor, fcntl.LOCK_SH)

    def discard_once_unused(self, wait: bool) -> None:
        with contextlib.suppress(OSError), self.lock.open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            self.discard()

    def discard(self) -> None:
        # A script may have made a folder read-only, and overlayfs leaves one that its owner cannot enter.
        for parent, folders, _ in os.walk(self.root):
            for folder in (Path(parent, name) for name in folders):
                with contextlib.suppress(OSError):
                    if not folder.is_symlink():
                        folder.chmod(stat.S_IRWXU)
        shutil.rmtree(self.root, ignore_errors=True)
