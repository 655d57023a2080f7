#!/usr/bin/env python3
"""Times every command, format and stage on a small input and on one ten times as large.

    cargo build --release && python3 benches/commands.py

It prints a Markdown table for each part, and needs NumPy. A command that changes nothing is run
`--repeats` times, and the median is shown. Memory is that of the largest process, with the pages
that it has mapped, and never less than this script's own. Left out is what needs more than a CPU:
`--on slurm`, `wandb sync`, downloads, and `devices`.
"""

import json
import multiprocessing
import shlex
import shutil
import statistics
from collections.abc import Callable, Iterable
from typing import Any

from harness import NO_OP, Cost, Scratch, session

FORMATS = ["table", "md", "latex", "csv", "json"]
PATTERNS = ["TAV", "TA", "TV", "AV", "T", "A", "V"]
BASELINES = ["mult", "misa", "mmin", "tfr_net", "imder", "dicmor", "momke", "lnln", "mplmm"]
REPLAY = ["sh", "-c", 'cat rows >> "$ORCH_METRICS"', "{{lr}}"]
# Twenty rows of history, and a result that differs from run to run.
TRAINING = """for step in $(seq 20); do
echo "{\\"step\\": $step, \\"loss\\": 0.$1$2$step, \\"accuracy\\": 0.$2$1}"; done >> "$ORCH_METRICS"
"""


class Timer(Scratch):
    """One part at one scale."""

    def __init__(self, scratch: Scratch, name: str, scale: int) -> None:
        super().__init__(scratch.orch, scratch.folder / name, scratch.repeats)
        self.folder.mkdir()
        self.scale = scale
        self.costs: dict[str, Cost] = {}

    def run(self, arguments: str, status: int = 0) -> Cost:
        return self.cost([self.orch, *shlex.split(arguments)], status)

    def once(self, name: str, arguments: str) -> None:
        self.costs[name] = self.run(arguments)

    def median(self, arguments: str, name: str = "") -> None:
        costs = [self.run(arguments) for _ in range(self.repeats)]
        self.costs[name or f"`{arguments}`"] = Cost(*map(statistics.median, zip(*costs)))

    def formats(self, arguments: str, formats: list[str] = FORMATS) -> None:
        for form in formats:
            self.median(f"{arguments} --format {form}")

    def show_job(self, sweep: str) -> None:
        self.run(f"status {sweep} --format json")
        job = json.loads((self.folder / "stdout").read_text())["jobs"][-1]["id"]
        self.median(f"show {job}", "`show JOB`")

    def write(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text)

    def write_rows(self, name: str, rows: Iterable[dict[str, object]]) -> None:
        with (self.folder / name).open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def write_predictions(self, sizes: dict[str, int]) -> None:
        """Writes what a scored program hands in for a corpus of these sizes."""
        rows: Iterable[dict[str, object]] = (
            {"split": split, "id": f"{split}-{index}", "pattern": pattern, "pred": index % 5 - 2}
            for split in ["valid", "test"]
            for index in range(sizes[split])
            for pattern in PATTERNS
        )
        self.write_rows("predictions", rows)

    def corpus(self, name: str, train: int, widths: list[int], **options: Any) -> dict[str, int]:
        """Writes a pickle, in another process so that this one stays small. Gives its sizes."""
        sizes = {"train": train, "valid": train // 4, "test": train // 2}
        arguments = (self.folder / name, sizes, 50, widths)
        writer = multiprocessing.Process(target=write_corpus, args=arguments, kwargs=options)
        writer.start()
        writer.join()
        return sizes

    def paper_recipe(self, dataset: str, more: str = "") -> None:
        """Writes `r.toml`, for the paper's methods on a pickle."""
        params = f"dataset = '{dataset}', label_range = [-3, 3], frames = 10"
        self.write("r.toml", f"devices = 'cpu'\nparams = {{ {params} }}\n{more}")


def write_corpus(*arguments: Any, **options: Any) -> None:
    import corpora

    corpora.write_corpus(*arguments, **options)


def item(index: int) -> dict[str, object]:
    sign = 1 if index % 2 else -1
    source = {"source": "custom", "source_split": "test", "source_id": f"test-{index}"}
    signs = {"label_polarity": sign, "distractor_polarity": -sign}
    return {"uid": f"u{index}", "category": "LLV"[index % 3], **source, **signs}


def fixed(timer: Timer) -> None:
    """Commands without an input"""
    for arguments in ["--help", "schema", "completions bash", "doctor", "sweep paper --dry-run"]:
        timer.median(arguments)
    timer.once("`init`", "init")


def planning(timer: Timer) -> None:
    """Planning 5,000 and 50,000 runs"""
    cells = 50 * timer.scale
    timer.recipe("grid", [NO_OP, "{{cell}}"], cell=cells, seed=100)
    timer.formats("sweep grid --dry-run", ["table", "json"])
    timer.median("doctor grid")
    rounds = f"[[select]]\nsearch.lr = {list(range(50))}\nmetric = 'loss'"
    timer.recipe("search", [NO_OP], rounds, cell=cells, seed=1)
    timer.write("methods.toml", f"extends = 'table1'\nmatrix.seed = {list(range(cells * 25 // 4))}")
    for part in range(cells // 5):
        timer.recipe(f"part{part}", [NO_OP, str(part)], seed=500)
    timer.write("parts.toml", f"include = {[f'part{part}' for part in range(cells // 5)]}")
    for recipe in ["search", "methods", "parts"]:
        timer.median(f"sweep {recipe} --dry-run")


def store(timer: Timer) -> None:
    """A program's sweep of 200 and 2,000 runs, with 20 rows of history each"""
    timer.write("train.sh", TRAINING)
    command = ["sh", "train.sh", "{{lr}}", "{{seed}}", "{{ema}}"]
    timer.recipe("r", command, lr=20 * timer.scale, ema=2, seed=5)
    timer.once("`sweep`", "sweep r --devices cpu")
    timer.median("sweep r --devices cpu", "`sweep`, with nothing to run")
    for arguments in ["resume", "retry", "status", "status --jobs", "status --format json"]:
        timer.median(arguments)
    timer.show_job("r")
    timer.formats("results")
    for flags in ["--against lr=0", "--against ema=0", "--by seed", "--where seed=1", "--all"]:
        timer.median(f"results {flags}")
    timer.median("report --out r.html")
    timer.once("`wandb export`", "wandb export --out offline")
    shutil.rmtree(timer.folder / ".orch/index")
    timer.once("`results`, with the index deleted", "results")
    timer.median("gc")
    timer.once("`gc --forget`", "gc --forget r --yes")


def reported(timer: Timer, rows: int, metrics: int) -> None:
    """Ten runs that each report this many rows of this many metrics."""
    names = [f"loss{metric}" for metric in range(metrics)]
    timer.write_rows(
        "rows", ({"step": n, **dict.fromkeys(names, 1 / (n + 1))} for n in range(rows))
    )
    timer.recipe("r", REPLAY, lr=2, seed=5)
    timer.once("`sweep`", "sweep r --devices cpu")
    for arguments in ["results", "results --against lr=0", "report --out r.html"]:
        timer.median(arguments)
    timer.once("`wandb export`", "wandb export --out offline")


def histories(timer: Timer) -> None:
    """Ten runs with 5,000 and 50,000 rows of ten metrics"""
    reported(timer, 5000 * timer.scale, 10)


def metrics(timer: Timer) -> None:
    """Ten runs with 20 rows of 100 and 1,000 metrics"""
    reported(timer, 20, 100 * timer.scale)


def sweeps(timer: Timer) -> None:
    """A store of 10 and 100 sweeps of five runs"""
    timer.write_rows("rows", [{"loss": 0.5}])
    for sweep in range(10 * timer.scale):
        timer.recipe(f"r{sweep}", REPLAY, f"lr = {sweep}", seed=5)
        timer.run(f"sweep r{sweep} --devices cpu")
    for arguments in ["status", "results --all", "gc"]:
        timer.median(arguments)
    timer.show_job("r0")


def control(timer: Timer) -> None:
    """A running sweep of 1,000 and 10,000 jobs; a log of 10 and 100 MB"""
    timer.recipe("wait", ["sleep", "600"], seed=1000 * timer.scale)
    timer.once("`sweep --detach`", "sweep wait --devices cpu --detach")
    try:
        timer.median("status")
    finally:
        timer.once("`cancel`", "cancel wait")
    timer.recipe("loud", ["sh", "-c", f"yes a line of output | head -c {timer.scale}0000000"])
    timer.once("`sweep` of the job that writes it", "sweep loud --devices cpu")
    timer.median("logs")


def corpora(timer: Timer) -> None:
    """Pickles of 210 and 2,100 samples of MOSI's widths; those of lists are a tenth as wide"""
    row = "{ label = 'own', command = { run = ['sh', 'own.sh'], inputs = [], scored = true } }"
    timer.write("own.sh", 'cp predictions "$ORCH_PREDICTIONS"')
    kinds: dict[str, dict[str, Any]] = {
        "protocol 2": {"protocol": 2},
        "lists": {"lists": True},
        "protocol 5": {"protocol": 5},
    }
    file = "data/raw/MOSI/aligned_50.pkl"
    timer.paper_recipe(file, f"variant = [{row}]")
    for name, options in kinds.items():
        widths = [72, 3, 4] if name == "lists" else [768, 5, 20]
        sizes = timer.corpus(file, 120 * timer.scale, widths, **options)
        timer.write_predictions(sizes)
        timer.once(f"prepare, annotate and a scored program: {name}", "sweep r --set frames=50")
    timer.once("a scored program alone", "sweep r --set frames=50 --set seed=1")
    timer.median("doctor", "`doctor`, with the checksum")
    timer.corpus(file, 120 * timer.scale, [768, 5, 20], unimodal=False)
    timer.once("prepare, and annotate by experts", "sweep r --set expert_epochs=1")


def stages(timer: Timer) -> None:
    """One epoch on 64 and 640 samples of 10 frames, and predicting three quarters as many"""
    sizes = timer.corpus("corpus.pkl", 64 * timer.scale, [64, 5, 20])
    timer.write_rows("items.jsonl", map(item, range(sizes["test"])))
    timer.paper_recipe("corpus.pkl")
    sweep = "sweep r --set epochs=1"
    decoder = f"{sweep} --set backbone=demo"
    timer.run(f"{decoder} --set seed=1 --set backbone_layers=1")
    for method in ["llm_fusion", "learned_gate", "cover"]:
        timer.once(f"train `{method}`", f"{decoder} --set method={method}")
    predictions = ["mode=steering", "mode=steering --set steering=calibrated", "diagnose=TAV"]
    for setting in [*predictions, "mrbench_h=items.jsonl"]:
        timer.once(f"predict `{setting.split()[-1]}`", f"{decoder} --set {setting}")
    timer.once("`export`", "export --out out")
    for flags in ["", "--tau-test 0.2", "--steering", "--diagnose TAV", "--mrbench-h items.jsonl"]:
        timer.once(f"`{f'eval {flags}'.strip()}`", f"eval out/custom/cover_s42 {flags}")
    timer.once("hide, and train `cover`", f"{decoder} --set missing=permanent")
    fitting = {"imder": "--set sampler_steps=2", "tfr_net": "--set temporal_heads=5"}
    for method in BASELINES:
        flags = f"--set method={method} --set batch=8 {fitting.get(method, '')}"
        timer.once(f"train `{method}`", f"{sweep} {flags}")


def tables(timer: Timer) -> None:
    """24 and 240 trainings of the paper's methods, each read by four rows"""
    timer.corpus("corpus.pkl", 32, [8, 4, 4])
    tiny = "backbone = 'demo'\nbackbone_layers = 1\nepochs = 1\nmode = 'robust'"
    axes = f"tau_test = [0.1, 0.2, 0.3, 0.5]\nseed = [1, 2, 3]\nlr = {rates(8 * timer.scale)}"
    timer.paper_recipe("corpus.pkl", f"[matrix]\n{tiny}\n{axes}")
    timer.once("`sweep`", "sweep r")
    shutil.rmtree(timer.folder / ".orch/index")
    timer.once("`results`, with the index deleted", "results")
    timer.formats("results", ["table", "json"])
    timer.median("report --out r.html")
    timer.once("`export`", "export --out out")
    timer.once("`wandb export`", "wandb export --out offline")


def rates(count: int) -> list[float]:
    return [(step + 1) * 1e-5 for step in range(count)]


def scores(timer: Timer) -> None:
    """Scoring 20,000 and 200,000 predictions"""
    count, models = 20_000 * timer.scale, 10 * timer.scale
    signs = {"label_polarity": 1, "polarity": {"t": -1, "a": 1, "v": 1}, "shortcut_polarity": -1}
    kinds = ["consensus", "conflict"]
    timer.write_rows("cases", ({"id": i, "case_type": kinds[i % 2], **signs} for i in range(count)))
    timer.write_rows("preds", ({"id": i, "pred": i % 5 - 2} for i in range(count)))
    timer.formats("score mrbench-a --items cases preds")
    timer.write_rows("items", map(item, range(1000)))
    answers: Iterable[dict[str, object]] = (
        {"uid": f"u{index}", "model": f"m{model}", "view": view, "polarity": index % 3 - 1}
        for model in range(models)
        for view in ["full", "nonverbal"]
        for index in range(1000)
    )
    timer.write_rows("answers", answers)
    timer.formats("score mrbench-h --items items answers")
    timer.cost(["gzip", "answers"])
    timer.median("score mrbench-h --items items answers.gz")


def bench(timer: Timer) -> None:
    """`orch bench` with batches of 2 and 20"""
    flags = f"--device cpu --steps 1 --warmup 0 --batch {2 * timer.scale} --valid-samples 2"
    timer.once("one layer of SmolLM2-135M", f"bench {flags} --backbone smollm2-135m --layers 1")
    timer.once("MISA", f"bench {flags} --method misa")


PARTS: list[Callable[[Timer], None]] = [
    fixed,
    planning,
    store,
    histories,
    metrics,
    sweeps,
    control,
    corpora,
    stages,
    tables,
    scores,
    bench,
]


def figures(values: list[float], decimals: int) -> str:
    """One cost at each scale, and the ratio if there are two."""
    ratio = f" ({values[1] / values[0]:.1f}×)" if len(values) > 1 and values[0] else ""
    return " → ".join(f"{value:.{decimals}f}" for value in values) + ratio


def report(about: str, every: list[Callable[[Timer], None]]) -> None:
    parts = {part.__name__: part for part in every}
    with session(about, list(parts), repeats=3) as (scratch, chosen):
        for name in chosen:
            timers = [
                Timer(scratch, f"{name}{n}", n) for n in ([1] if name == "fixed" else [1, 10])
            ]
            for timer in timers:
                parts[name](timer)
                shutil.rmtree(timer.folder)
            print(f"| {parts[name].__doc__} | Wall, s | CPU, s | Peak, MiB |\n|:--|--:|--:|--:|")
            for row in timers[0].costs:
                columns = zip(*(timer.costs[row] for timer in timers))
                shown = [figures(list(column), n) for column, n in zip(columns, [3, 3, 0])]
                print(f"| {row} | {' | '.join(shown)} |")
            print(flush=True)


if __name__ == "__main__":
    report(__doc__, PARTS)
