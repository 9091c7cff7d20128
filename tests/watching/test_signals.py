"""A signal reaches a watched script as often as it would reach the script alone."""

import os
import pty
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

WATCH = [sys.executable, "-m", "trainwreck", "watch"]
# Prints each signal's name. SIGUSR2 ends it: signals are passed on in order, so it comes after any duplicate.
LISTENER = """
import os, signal, sys, time
for name in ("SIGTERM", "SIGINT", "SIGUSR1"):
    signal.signal(getattr(signal, name), lambda n, _: os.write(1, signal.Signals(n).name.encode() + b"\\n"))
signal.signal(signal.SIGUSR2, lambda *_: sys.exit(5))
print(os.getpid(), flush=True)
while True:
    time.sleep(0.005)
"""
SHELL_LISTENER = "trap 'echo SIGTERM' TERM; trap 'exit 5' USR2; echo $$; while :; do sleep 0.02; done"


@pytest.fixture
def start(tmp_path):
    processes = []

    def watched(*command, **popen):
        process = subprocess.Popen(
            [*WATCH, "--", *command],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **popen,
        )
        processes.append(process)
        return process, int(process.stdout.readline())

    yield watched
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def heard(watcher):
    watcher.send_signal(signal.SIGUSR2)
    names = watcher.communicate(timeout=60)[0].split()
    assert watcher.returncode == 5
    return names


def to_all(watcher, _):
    return [watcher, *(child.pid for child in psutil.Process(watcher).children())]


SENDERS = {
    "to us": lambda watcher, script: [watcher],
    "to the group": lambda watcher, script: [-watcher],
    "script first": lambda watcher, script: [script, watcher],
    "script last": lambda watcher, script: [watcher, script],
    "to all": to_all,
}


@pytest.mark.parametrize("sender", SENDERS)
def test_each_signal_arrives_once_and_a_second_one_too(sender, start):
    watcher, script = start(sys.executable, "-c", LISTENER)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):
        for pid in SENDERS[sender](watcher.pid, script):
            os.kill(pid, number)
            time.sleep(0.02)
        time.sleep(0.05)
    assert sorted(heard(watcher)) == ["SIGINT", "SIGTERM", "SIGTERM", "SIGUSR1"]


@pytest.mark.parametrize("sender", ["to us", "to the group", "to all"])
def test_a_command_that_is_not_python(sender, start):
    watcher, script = start("sh", "-c", SHELL_LISTENER)
    for pid in SENDERS[sender](watcher.pid, script):
        os.kill(pid, signal.SIGTERM)
    time.sleep(0.2)
    assert heard(watcher) == ["SIGTERM"]


def test_what_nohup_ignores_stays_ignored_and_a_fatal_signal_is_our_status(start):
    script = "import signal, time; print(int(signal.getsignal(signal.SIGHUP)), flush=True); time.sleep(60)"
    watcher, handler = start(
        sys.executable, "-c", script, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    assert handler == signal.SIG_IGN
    watcher.send_signal(signal.SIGHUP)
    watcher.send_signal(signal.SIGTERM)
    assert watcher.wait(60) == -signal.SIGTERM


def test_a_terminal_gives_input_ctrl_c_and_ctrl_z(tmp_path):
    # Python puts off the handler of a signal that comes just before a blocking read, so the script polls.
    (tmp_path / "ask.py").write_text(
        "import select, signal\n"
        "got = []\n"
        "signal.signal(signal.SIGINT, lambda *_: got.append(print('interrupted')))\n"
        "print('first', input('ready?').upper())\n"
        "while not select.select([0], [], [], 0.05)[0]: pass\n"
        "print('second', input().upper(), len(got))\n"
    )
    ours, theirs = pty.openpty()
    shell = subprocess.Popen(
        ["bash", "--norc", "--noprofile", "-i"],
        cwd=tmp_path,
        env=os.environ | {"HISTFILE": os.devnull},
        preexec_fn=lambda: os.login_tty(theirs),
        pass_fds=[theirs],
    )

    def type_and_expect(keys, answer):
        os.write(ours, keys.encode())
        shown = b""
        while answer.encode() not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)

    try:
        type_and_expect(" ".join([*WATCH, "ask.py\n"]), "ready?")
        type_and_expect("one\n", "first ONE")
        type_and_expect("\x03", "interrupted")
        type_and_expect("\x1a", "Stopped")
        type_and_expect("fg; echo status $?\n", "ask.py")
        time.sleep(1)  # long enough for a duplicate to come
        type_and_expect("two\n", "second TWO 1")
        type_and_expect("", "status 0")
    finally:
        os.close(ours)
        os.close(theirs)
        shell.kill()
        shell.wait()
