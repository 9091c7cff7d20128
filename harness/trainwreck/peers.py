"""What a diagnostic's author needs to put it on the scoreboard. docs/peers.md shows how."""

from trainwreck.bench.peers.live import LiveRun, Loop, Step
from trainwreck.bench.peers.tool import Launch, Message, Tool

__all__ = ["Launch", "LiveRun", "Loop", "Message", "Step", "Tool"]
