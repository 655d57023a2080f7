"""Runs whole commands in a scratch folder and says what they cost."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
NO_OP = shutil.which("true") or "true"


class Cost(NamedTuple):
    wall: float
    # Of the command and every process that it has waited for.
    cpu: float
    # Of the largest of those. Linux starts the count at the size of the process that calls.
    peak_mib: float


class Scratch:
    def __init__(self, orch: Path, folder: Path, repeats: int) -> None:
        self.orch, self.folder, self.repeats = orch, folder, repeats

    def recipe(self, name: str, command: object, more: str = "", **axes: int) -> str:
        """Writes a recipe that runs `command` over axes of these lengths."""
        lines = ["[command]", f"run = {command}", "inputs = []", "[matrix]"]
        lines += [f"{key} = {list(range(count))}" for key, count in axes.items()]
        (self.folder / f"{name}.toml").write_text("\n".join([*lines, more]))
        return f"{name}.toml"

    def cost(self, command: Sequence[str | Path], status: int = 0, stdin: bytes = b"") -> Cost:
        """Runs a command, which must exit with `status`. Its output goes to the file `stdout`."""
        paths = [self.folder / name for name in ("stdin", "stdout", "stderr")]
        paths[0].write_bytes(stdin)
        with paths[0].open("rb") as given, paths[1].open("wb") as out, paths[2].open("wb") as err:
            start = time.perf_counter()
            child = subprocess.Popen(command, cwd=self.folder, stdin=given, stdout=out, stderr=err)
            _, ending, usage = os.wait4(child.pid, 0)
            wall = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(ending)
        if child.returncode != status:
            raise SystemExit(f"{command} exited with {child.returncode}:\n{paths[2].read_text()}")
        return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


@contextmanager
def session(about: str, parts: list[str], repeats: int) -> Iterator[tuple[Scratch, list[str]]]:
    """Reads the flags, and gives an empty folder and the parts to run."""
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--orch", type=Path, default=ROOT / "target/release/orch")
    parser.add_argument("--folder", type=Path, default=ROOT / "target")
    parser.add_argument("--repeats", type=int, default=repeats)
    parser.add_argument("--only", choices=parts, action="append")
    args = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("ORCH_", "WANDB_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(dir=args.folder.resolve()) as folder:
        # The user's settings could send the jobs to a cluster, or the runs to W&B.
        os.environ["XDG_CONFIG_HOME"] = folder
        yield Scratch(args.orch.resolve(), Path(folder), args.repeats), args.only or parts
