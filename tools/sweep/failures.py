"""Say why runs failed, from their logs."""

import re
import signal
from collections import defaultdict

from sweep.launch import ATTEMPT, EXIT, Job

# The ways in which a script states an error. In each, the one group is the message.
ERROR = re.compile(
    r"^(error: .*)"  # our own
    r"|^Traceback .*\n(?: .*\n)+(.+)"  # Python's, below the indented frames
    r"|^╭.*\n((?:│ [^─].*\n)+)",  # tyro's, in a box, above the first rule
    re.MULTILINE,
)
IGNORED = re.compile(r"^Exception ignored .*\nTraceback .*\n(?: .*\n)+.+", re.MULTILINE)


def last_error(output: str) -> str:
    """The last error that a script printed, on one line; failing that, its last line."""
    output = IGNORED.sub("", output)
    if errors := ERROR.findall(output):
        message = "".join(errors[-1]).replace("│", "")
        return " ".join(message.split())
    return output.strip().rpartition("\n")[2]


def cause(job: Job) -> str:
    """Why the latest attempt at `job` did not finish."""
    log = job.log.read_text(encoding="utf-8", errors="replace") if job.log.exists() else ""
    attempt = log.rpartition(ATTEMPT)[2].partition("\n")[2]
    ending = re.search(rf"^{EXIT}(-?\d+)$", attempt, re.MULTILINE)
    if ending is None:
        return "the job was cancelled or lost, and left no exit status"

    status = int(ending[1])
    if status == 0:
        return "the script ended without writing the file 'finished'"
    if status == -9:
        return "killed by signal 9, often for lack of memory"
    if status < 0:
        return f"killed by signal {-status} ({signal.strsignal(-status)})"

    message = last_error(attempt[: ending.start()])
    message = message.replace(str(job.run_dir), "RUN_DIR")  # or no two runs would share a cause
    return message or f"exit status {status}, with no message"


def describe(failed: list[Job]) -> list[str]:
    """A line for each run, and then one for each distinct cause."""
    lines = []
    by_cause = defaultdict(list)
    for job in failed:
        lines.append(f"failed: {job.run_dir} (log: {job.log})")
        by_cause[cause(job)].append(job)

    for message, (first, *others) in by_cause.items():
        who = first.run_dir.name
        if others:
            who += f" and {len(others)} more"
        lines.append(f"why {who}: {message}")
    return lines
