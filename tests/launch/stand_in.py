"""The real launcher over a stand-in for msrun and for training, so that its supervision is quick to test.

python -m tests.launch.stand_in launcher NNODES NODE_RANK PORT ACT ACT ...    one act for each rank
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from txl.errors import TxlError
from txl.launch.worker import report_to_launcher

SELF = [sys.executable, "-m", "tests.launch.stand_in"]


def launcher(nnodes, node_rank, port, *acts):
    from txl.launch import supervise
    from txl.launch.machines import find_machines
    from txl.launch.plan import Plan

    class StandInPlan(Plan):
        def command(self, arguments, log_dir):
            return [*SELF, "msrun", *(f"{rank}={acts[rank]}" for rank in self.local_ranks)]

    supervise.GRACE_SECONDS = supervise.SCHEDULER_SECONDS = 0.5
    machines = find_machines(
        nnodes=int(nnodes), node_rank=int(node_rank), master_addr="127.0.0.1", master_port=int(port)
    )
    plan = StandInPlan(machines=machines, device="CPU", ranks=len(acts), environment={})
    try:
        return supervise.supervise(plan, [], Path("logs"), stop_deadline=float(os.environ.get("DEADLINE", 60)))
    except TxlError as error:
        print(error, file=sys.stderr)
        return error.status


def msrun(*jobs):
    for name, act in [("scheduler", "hang"), *(job.split("=") for job in jobs)]:
        role = {"MS_ROLE": "MS_SCHED"} if name == "scheduler" else {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": name}
        with open(f"logs/{name if name == 'scheduler' else 'worker_' + name}.log", "w") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": name != "scheduler"}
            subprocess.Popen([*SELF, "worker", name, act], env=os.environ | role, **options)


def worker(name, act):
    report_to_launcher()
    if act in ("train", "hang"):
        signal.signal(signal.SIGTERM, (lambda *_: sys.exit(75)) if act == "train" else signal.SIG_IGN)
    if act == "hang":
        subprocess.Popen(["sleep", "2"])  # as an operator compiler would be
    print(f"result of {name}", flush=True)
    print(f"words of {name}", file=sys.stderr, flush=True)
    Path(f"{name}.{os.getpid()}.ready").touch()
    if act.isdigit():
        return int(act)
    time.sleep(120)


if __name__ == "__main__":
    sys.exit({"launcher": launcher, "msrun": msrun, "worker": worker}[sys.argv[1]](*sys.argv[2:]))
