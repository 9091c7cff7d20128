"""What a forked process does to run a script under another tool."""

from trainwreck.bench.job import Job
from trainwreck.bench.peers.live import LiveRun
from trainwreck.bench.peers.message_log import LoggedMessage
from trainwreck.bench.peers.registry import PLAIN, load_tool, tool_in
from trainwreck.bench.peers.tool import Launch
from trainwreck.bench.processes import run_script


def run_under_tool(job: Job, name: str) -> None:
    if name == PLAIN:
        run_script(job.script, *job.argv)
        return
    tool = tool_in(job.tool_file) if job.tool_file else load_tool(name)
    if job.reference:
        job.reference.folder.mkdir(exist_ok=True)
        script, reference = ([str(each.script), *each.argv] for each in (job, job.reference))
        tool.launch(Launch(job.folder, script, reference, shared=job.reference.folder))
        return
    tool.attach(run := LiveRun(job.folder))
    run.start()
    try:
        run_script(job.script, *job.argv)
    except Exception as error:
        if message := tool.stopped(error):
            run.note(LoggedMessage("stop", message.kind, message.text, run.step))
        raise
    for callback in run.on_end:
        callback()
