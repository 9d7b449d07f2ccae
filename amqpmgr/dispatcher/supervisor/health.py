"""The health of a process, and the reason for it."""

from amqpmgr.control.protocol import State, printable
from amqpmgr.dispatcher.supervisor.process import Process


def health(process: Process) -> tuple[str, str | None]:
    if process.wanted and process.streak.crashes:
        uptime = process.child.uptime if process.child else 0
        if process.state in (State.FATAL, State.EXITED) or process.streak.is_loop(uptime):
            return "crashing", str(process.exit_info)
    if not process.is_live:
        return "ok", None
    finding = process.liveness.finding
    if finding and finding.health == "stalled":
        return finding
    if process.stat("subscribed") is False and process.stat("trouble"):
        return "disconnected", printable(str(process.stat("trouble")))
    if process.stat("held"):
        return "held", printable(str(process.stat("held")))
    return finding or ("ok", None)
