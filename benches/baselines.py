#!/usr/bin/env python3
"""Times one training step of each baseline at MOSI's size, on one CPU thread.

    benches/baselines.py [--orch target/release/orch] [METHOD ...]

The upstream figures are only a guide. They are those of the authors' PyTorch programs on one
thread of a loaded AMD EPYC, and were not measured on this machine.
"""

import argparse
import json
import subprocess

# The least and the most seconds for one step, and its batch.
UPSTREAM = {
    "mult": (0.55, 0.55, 16),
    "misa": (0.034, 0.034, 16),
    "mmin": (0.78, 0.78, 64),
    "tfr_net": (1.1, 1.1, 24),
    "imder": (9, 18, 32),
    "dicmor": (0.25, 0.25, 4),
    "momke": (3.0, 3.0, 32),
    "lnln": (2.4, 2.4, 64),
    "mplmm": (1.8, 1.8, 64),
}


def span(least: float, most: float) -> str:
    return f"{least:.3g}" if least == most else f"{least:.3g} to {most:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--orch", default="target/release/orch")
    parser.add_argument("--steps", type=int, default=5, help="the median of this many is shown")
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=", ".join(UPSTREAM))
    args = parser.parse_args()
    for method in set(args.methods) - set(UPSTREAM):
        parser.error(f"`{method}` is not a baseline")

    row = "{:<8} {:>5} {:>12} {:>22} {:>14}".format
    print(row("method", "batch", "CPU s a step", "upstream (a guide), s", "times as fast"))
    for method in args.methods or UPSTREAM:
        least, most, batch = UPSTREAM[method]
        flags = f"--device cpu --threads 1 --warmup 1 --valid-samples 0 --steps {args.steps}"
        command = [args.orch, "bench", "--method", method, "--batch", str(batch), *flags.split()]
        step = json.loads(subprocess.check_output(command))["step_cpu_s"]
        figures = f"{step:.3g}", span(least, most), span(least / step, most / step)
        print(row(method, batch, *figures), flush=True)


if __name__ == "__main__":
    main()
