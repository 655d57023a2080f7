"""Runs orch and the PyTorch peer in turn on this machine, and prints their ratios.

    python benches/compare.py cuda    # about 8 minutes
    python benches/compare.py cpu     # about 4 minutes on 2 cores

Name parts after the device to run only those. Both sides do the same work: dropout, the optimiser
and weight averaging are on, and the precision is the same unless a line says otherwise.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).resolve().parent
# Without these, page faults slow PyTorch on the CPU and flatter us.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "40000000000"}
# Seven steps go once round the patterns of the batches, so every shape has been seen.
GPU_STEPS = "--warmup 7 --steps 14"
CPU_SIZE = "--threads 2 --layers 2 --batch 14 --valid-samples 0 --warmup 1"
MOSI_STEPS, MOSI_VALID, MOSI_TEST, EPOCHS = 40, 229, 686, 30

Report = dict[str, Any]


def output(command: list[str | Path], env: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        command, env=os.environ | (env or {}), capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def timed(command: list[str | Path]) -> float:
    start = time.perf_counter()
    output(command)
    return time.perf_counter() - start


def ratio(name: str, ours: float, theirs: float, target: str, unit: str = "s") -> str:
    return f"{name}: {ours:.4g} {unit} against {theirs:.4g}: {theirs / ours:.2f}x ({target})"


@dataclass(frozen=True)
class Bench:
    binary: Path
    device: str
    scratch: Path

    def orch(self, flags: str) -> Report:
        command: list[str | Path] = [self.binary, "bench", "--device", self.device]
        return dict(json.loads(output([*command, *flags.split()])))

    def script(self, name: str, *arguments: str | Path) -> str:
        env = MALLOC if self.device == "cpu" else {}
        return output([sys.executable, "-B", HERE / name, *arguments], env)

    def peer(self, flags: str) -> Report:
        arguments = ["time", "--device", self.device, *flags.split()]
        return dict(json.loads(self.script("torch_peer.py", *arguments)))

    def sweep(self, recipe: str, *flags: str) -> float:
        (self.scratch / "recipe.toml").write_text(recipe)
        store = ["--store", str(self.scratch / "store")]
        return timed([self.binary, "sweep", self.scratch / "recipe.toml", *store, *flags])


def gpu_steps(bench: Bench) -> Iterator[str]:
    ours = bench.orch(f"{GPU_STEPS} --valid-samples {MOSI_VALID}")
    yield ours["device"]
    published = bench.peer("--mode published --valid-samples 64")
    yield ratio("CoVeR step, published", ours["step_s"], published["step_s"], "target 8x")
    key = "valid_s_per_sample"
    yield ratio("CoVeR validation, published", ours[key], published[key], "target 12x")
    plain = f"--method llm_fusion --valid-samples 0 {GPU_STEPS}"
    fusion = bench.orch(plain)["step_s"], bench.peer(f"{plain} --mode published")["step_s"]
    yield ratio("LLM-Fusion step, published", *fusion, "target 4x")


def gpu_compiled(bench: Bench) -> Iterator[str]:
    flags = f"{GPU_STEPS} --valid-samples 0 --mode packed --compile"
    times = bench.orch(flags)["step_s"], bench.peer(flags)["step_s"]
    yield ratio("CoVeR step, packed --compile", *times, "target 1.25x")


def matrix_rate() -> float:
    """The GPU's operations per second on a large bf16 matmul."""
    import torch

    size, repeats = 8192, 50
    a, b = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    for _ in range(2):  # the first round warms up
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            a @ b
        torch.cuda.synchronize()
    return 2 * size**3 * repeats / (time.perf_counter() - start)


def gpu_rate(bench: Bench) -> Iterator[str]:
    """A lower bound: the time is that of the whole step, with the head and the optimiser."""
    peak = matrix_rate()
    for method in ("cover", "no_gate", "learned_gate"):
        report = bench.orch(f"{GPU_STEPS} --valid-samples 0 --method {method}")
        rate = report["operations_per_step"] / report["step_s"]
        yield (
            f"{method} step: {report['step_s']:.4g} s; decoder at least {rate / 1e12:.0f} of "
            f"{peak / 1e12:.0f} TFLOP/s: {rate / peak:.0%} (target 50%)"
        )


def gpu_memory(bench: Bench) -> Iterator[str]:
    for backbone, limit in (("qwen3-0.6b", 16), ("qwen3-1.7b", 22)):
        flags = f"--backbone {backbone} --complete --steps 2 --memory 22GiB"
        report = bench.orch(flags)
        yield (
            f"{backbone}, every sample complete: {report['peak_memory_mib'] / 1024:.1f} GiB "
            f"(target {limit}), {report['recomputed_layers']} layers recomputed, "
            f"{report['step_s']:.3g} s a step"
        )


def gpu_sweep(bench: Bench) -> Iterator[str]:
    """Whole `orch sweep` commands, once the corpus is prepared and the kernels are compiled."""
    corpus, backbone = bench.scratch / "mosi.pkl", bench.scratch / "backbone"
    bench.script("inputs.py", corpus, backbone)
    rates = bench.orch(f"{GPU_STEPS} --valid-samples {MOSI_VALID} --backbone {backbone}")

    def work(epochs: int) -> float:
        predictions = (epochs + 1) * MOSI_VALID + MOSI_TEST
        return float(
            epochs * MOSI_STEPS * rates["step_s"] + predictions * rates["valid_s_per_sample"]
        )

    recipe = (
        f'[params]\nmethod = "cover"\ndataset = "{corpus}"\nlabel_range = [-3, 3]\n'
        f'backbone = "{backbone}"\n'
    )
    bench.sweep(recipe, "--set", "epochs=1")
    idle = bench.sweep(recipe, "--set", "epochs=1", "--set", "seed=[1,2]") / 2 - work(1)
    yield f"a job's time besides its steps and predictions: {idle:.1f} s (target 5)"
    whole = bench.sweep(recipe, "--set", f"epochs={EPOCHS}")
    planned = work(EPOCHS) - work(0)
    yield (
        f"a whole training: {whole:.1f} s for {planned:.1f} s of steps and validations: "
        f"{whole / planned - 1:+.1%} (target +10%)"
    )


def cpu_steps(bench: Bench) -> Iterator[str]:
    ours = bench.orch(f"{CPU_SIZE} --steps 3")
    peers = (
        ("published", "--mode published --steps 1", "target 7x"),
        ("packed", "--mode packed --steps 3", "target 1.8x"),
        ("packed in bf16, ours in f32", "--mode packed --steps 3 --dtype bf16", "no target"),
    )
    for name, flags, target in peers:
        theirs = bench.peer(f"{CPU_SIZE} {flags}")
        yield ratio(f"CoVeR step, {name}", ours["step_s"], theirs["step_s"], target)
        if name == "packed":
            memory = ours["peak_memory_mib"], theirs["peak_memory_mib"]
            yield ratio("memory, packed", *memory, "target above 1x", "MiB")


def cpu_experts(bench: Bench) -> Iterator[str]:
    for modality, width in (("text", 768), ("audio", 5)):
        ours = bench.orch(f"--expert {modality} --threads 1 --warmup 1 --steps 3")["epoch_s"]
        theirs = json.loads(bench.script("expert_peer.py", str(width)))["epoch_s"]
        yield ratio(f"the {modality} expert's epoch on one thread", ours, theirs, "target 1x")


def prepare_seconds(bench: Bench, recipe: Path) -> float:
    """From the start of a sweep, which also digests the pickle, until its `prepare` is done."""
    with tempfile.TemporaryDirectory(dir=bench.scratch) as store:
        # The limit counts all memory but mapped files.
        command: list[str | Path] = ["prlimit", f"--data={2**30}", bench.binary, "sweep", recipe]
        command += ["--devices", "cpu", "--store", store]
        start = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as sweep:
            if not any("] done " in line and " prepare" in line for line in sweep.stderr or []):
                sys.exit("prepare failed")
            seconds = time.perf_counter() - start
            sweep.terminate()
            sweep.communicate()
    return seconds


def cpu_prepare(bench: Bench) -> Iterator[str]:
    """The medians of five turns each, since the page cache makes single times differ twofold."""
    corpus, recipe = bench.scratch / "mosei.pkl", bench.scratch / "prepare.toml"
    bench.script("prepare_peer.py", "make", corpus)
    recipe.write_text(f'[params]\nmethod = "misa"\ndataset = "{corpus}"\nlabel_range = [-3, 3]\n')
    ours, theirs = [], []
    for _ in range(5):
        peer = bench.script("prepare_peer.py", "time", corpus, bench.scratch / "peer.pt")
        theirs.append(json.loads(peer)["seconds"])
        ours.append(prepare_seconds(bench, recipe))
    yield ratio("planning and prepare, within 1 GiB", median(ours), median(theirs), "target 3x")


PARTS: dict[str, dict[str, Callable[[Bench], Iterator[str]]]] = {
    "cuda": {
        "steps": gpu_steps,
        "rate": gpu_rate,
        "memory": gpu_memory,
        "sweep": gpu_sweep,
        "compiled": gpu_compiled,
    },
    "cpu": {"steps": cpu_steps, "experts": cpu_experts, "prepare": cpu_prepare},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=PARTS)
    parser.add_argument("parts", nargs="*", help=f"of {[list(parts) for parts in PARTS.values()]}")
    parser.add_argument("--orch", type=Path, default=HERE.parent / "target" / "release" / "orch")
    args = parser.parse_args()
    parts = PARTS[args.device]
    if unknown := set(args.parts) - set(parts):
        parser.error(f"{args.device} has the parts {list(parts)}, not {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.orch.resolve(), args.device, Path(scratch))
        for name in args.parts or parts:
            for line in parts[name](bench):
                print(line, flush=True)


if __name__ == "__main__":
    main()
