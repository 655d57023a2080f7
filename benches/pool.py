#!/usr/bin/env python3
"""Times the pool, the planner and the queries against their targets.

    cargo build --release && python3 benches/pool.py

Each figure is the median wall time of a whole `orch` command. The stores are made under
`--folder`, which should be on the disk that real stores use: on tmpfs, fsync costs nothing.
"""

import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from harness import NO_OP, Scratch, session

REPORT = """echo '{"loss": 0.5, "accuracy": 0.75}' >> "$ORCH_METRICS\""""


class Bench(Scratch):
    def once(self, command: Sequence[str | Path], status: int = 0, stdin: bytes = b"") -> float:
        return self.cost(command, status, stdin).wall

    def median(self, *arguments: str, status: int = 0) -> float:
        times = [self.once([self.orch, *arguments], status) for _ in range(self.repeats)]
        return statistics.median(times)

    def no_ops(self) -> None:
        recipe = self.recipe("no-op", [NO_OP], seed=200)
        sweep = [str(self.orch), "sweep", recipe, "--jobs", "2", "--devices", "cpu", "--store"]
        xargs, ours = [], []
        # In turn, so that a change in the machine's load falls on both.
        for repeat in range(self.repeats):
            xargs.append(self.once(["xargs", "-P2", "-n1", NO_OP], stdin=b"x\n" * 200))
            ours.append(self.once([*sweep, f"no-op-{repeat}"]))
        theirs_s, ours_s = statistics.median(xargs), statistics.median(ours)
        show("200 no-op jobs, xargs -P2", theirs_s, "s")
        show("200 no-op jobs, orch --jobs 2", ours_s, "s")
        show("  as a multiple of xargs", ours_s / theirs_s, "x", 4)

    def planning(self) -> None:
        for cells, target in [(100, 0.15), (1000, 1.5)]:
            recipe = self.recipe("plan", [NO_OP, "{{cell}}", "{{seed}}"], cell=cells, seed=100)
            show(
                f"planning {cells * 100:,} runs",
                self.median("sweep", recipe, "--dry-run"),
                "s",
                target,
            )
        recipe = self.recipe("huge", [NO_OP], cell=1001, seed=1000)
        show("refusing 1,001,000 runs", self.median("sweep", recipe, status=2), "s", 0.1)

    def queries(self) -> None:
        command = f"['sh', '-c', '''{REPORT}''', '{{{{cell}}}}']"
        recipe = self.recipe("large", command, cell=2000, seed=5)
        sweep = ["sweep", recipe, "--devices", "cpu"]
        show("running 10,000 one-line scripts", self.once([self.orch, *sweep]), "s")
        for query in ["status", "status --format json", "results", "results --format json"]:
            show(f"{query} on them", self.median(*query.split()), "s", 0.3)
        show("the same sweep again", self.median(*sweep), "s", 1)
        shutil.rmtree(self.folder / ".orch/index")
        show("results with the index deleted", self.once([self.orch, "results"]), "s")

    def waiting(self, seconds: int = 10) -> None:
        recipe = self.recipe("wait", ["sleep", "600"], seed=1000)
        command = [str(self.orch), "sweep", recipe, "--jobs", "2", "--devices", "cpu"]
        with subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL) as sweep:
            try:
                time.sleep(2)
                before = cpu_seconds(sweep.pid)
                time.sleep(seconds)
                used = cpu_seconds(sweep.pid) - before
            finally:
                sweep.terminate()
        show("a waiting coordinator, of one core", 100 * used / seconds, "%", 1)


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def show(what: str, figure: float, unit: str, target: float | None = None) -> None:
    verdict = (
        ""
        if target is None
        else f"  target {target} {unit}: {'met' if figure <= target else 'MISSED'}"
    )
    print(f"{what:<38}{figure:8.3f} {unit}{verdict}", flush=True)


def main() -> None:
    parts = ["no_ops", "planning", "queries", "waiting"]
    with session(__doc__, parts, repeats=7) as (scratch, chosen):
        bench = Bench(scratch.orch, scratch.folder, scratch.repeats)
        for part in chosen:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
