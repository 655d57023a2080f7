#!/usr/bin/env python3
"""Times the shapes of recipe and the forms of corpus that commands.py leaves out, in its way.

    cargo build --release && python3 benches/files.py

It needs NumPy and PyTorch, and 4 GiB of memory to write its largest pickle.
"""

import multiprocessing
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from commands import Timer, report
from harness import NO_OP

DEMO = "[params]\ndataset = 'demo'\nbackbone = 'demo'\n"
MOSI_WIDTHS = [768, 5, 20]
FEATURES = ["text", "audio", "vision"]
# Each spells an array in another way.
FORMS: dict[str, Callable[[Any], Any]] = {
    "float32": lambda array: array,
    "float64": lambda array: array.astype("float64"),
    "Fortran order": lambda array: array.copy("F"),
    "a list of arrays": list,
    "nested lists": lambda array: array.tolist(),
}


def axis(key: str, size: int) -> str:
    return f"[matrix]\n{key} = {list(range(1, size + 1))}\n"


def variants(count: int) -> str:
    return "".join(f"[[variant]]\nlabel = 'v{n}'\nepochs = {n + 1}\n" for n in range(count))


def program(inputs: list[str]) -> str:
    return f"[command]\nrun = {[NO_OP]}\ninputs = {inputs}\n"


def recipes(timer: Timer) -> None:
    """Planning, with ten times each count in the second figure"""

    def plan(name: str, parts: Iterable[str], flags: str = "", status: int = 0) -> None:
        timer.write("r.toml", "".join(parts))
        timer.costs[name] = timer.run(f"sweep r --dry-run {flags}", status)

    hundred, thousand = 100 * timer.scale, 1000 * timer.scale
    rule = "[[when]]\nmatch = {{ dataset = 'demo', epochs = {0} }}\nset = {{ lr = {0}e-6 }}\n"
    rules = map(rule.format, range(1, thousand + 1))
    plan("1,000 rules on 1,000 runs", [DEMO, axis("epochs", thousand), *rules])
    plan("1,000 variants", [DEMO, variants(thousand)], "--set lr=1e-3")
    plan("refusing a `--set` that makes them one", [DEMO, variants(thousand)], "--set epochs=1", 2)
    keys = (f"key{n} = {n}\n" for n in range(hundred))
    plan("100 keys", [program([]), axis("seed", 100), "[params]\n", *keys])
    timer.write("0.toml", DEMO + variants(50))
    for n in range(hundred):
        timer.write(f"{n + 1}.toml", f"extends = '{n}.toml'\nparams.seed = {n}")
    plan("a chain of 100 `extends`", [f"extends = '{hundred}.toml'"])
    names = [f"src/part{n // 20}/file{n}.py" for n in range(thousand)]
    for name in names:
        (timer.folder / name).parent.mkdir(parents=True, exist_ok=True)
        timer.write(name, name * 100)
    plan("1,000 files by pattern, 100 rows", [program(["src/**/*.py", "src"]), variants(hundred)])
    plan("1,000 files by name, 1,000 runs", [program(names), axis("seed", thousand)])


def respell(folder: Path, form: str) -> None:
    """Writes `plain.pkl` again, as `corpus.pkl`."""
    splits = pickle.loads((folder / "plain.pkl").read_bytes())
    for split in splits.values():
        split.update({key: FORMS[form](split[key]) for key in FEATURES})
    with (folder / "corpus.pkl").open("wb") as file:
        pickle.dump(splits, file)


def process(folder: Path) -> None:
    """Writes `plain.pkl` as the authors' processed file."""
    import torch

    saved: dict[str, Any] = {"meta": {"label_range": [-3, 3], "T": 50}}
    for name, split in pickle.loads((folder / "plain.pkl").read_bytes()).items():
        saved[name] = {key[0]: torch.tensor(split[key]).half() for key in FEATURES}
        saved[name]["id"] = split["id"]
        for suffix in ("", "_t", "_a", "_v"):
            saved[name][f"y{suffix}"] = torch.tensor(split[f"regression_labels{suffix.upper()}"])
    torch.save(saved, folder / "corpus.pt")


def sweep_scored(timer: Timer, name: str, file: str, sizes: dict[str, int], seeds: int = 1) -> None:
    """Sweeps a program that only hands in predictions, on annotations that need no experts."""
    (timer.folder / "data/mrbench_a").mkdir(parents=True, exist_ok=True)
    case = {"case_type": "conflict", "label_polarity": 1, "shortcut_polarity": -1}
    for split, size in sizes.items():
        cases = ({"id": f"{split}-{n}", **case} for n in range(size))
        timer.write_rows(f"data/mrbench_a/mosi_{split}.jsonl", cases)
    timer.write_predictions(sizes)
    run = ["sh", "-c", "cp predictions $ORCH_PREDICTIONS"]
    command = f"[command]\nrun = {run}\ninputs = []\nscored = true\n"
    corpus = f"data.mosi = '{file}'\nparams.dataset = 'mosi'\n"
    timer.write("r.toml", corpus + axis("seed", seeds) + command)
    timer.once(name, "sweep r --devices cpu")


def apart(function: Callable[..., None], *arguments: object) -> None:
    """In another process, so that this one stays small."""
    with multiprocessing.Pool(1) as pool:
        pool.apply(function, arguments)


def forms(timer: Timer) -> None:
    """From a file of 210 and 2,100 samples of MOSI's widths to a scored row"""
    sizes = timer.corpus("plain.pkl", 120 * timer.scale, MOSI_WIDTHS)
    for form in FORMS:
        apart(respell, timer.folder, form)
        sweep_scored(timer, form, "corpus.pkl", sizes)
    apart(process, timer.folder)
    sweep_scored(timer, "a processed `.pt`", "corpus.pt", sizes)


def scoring(timer: Timer) -> None:
    """Predictions for 6,000 and 60,000 samples"""
    sizes = timer.corpus("corpus.pkl", 8000 * timer.scale, [1, 1, 1])
    sweep_scored(timer, "five runs of a scored program", "corpus.pkl", sizes, seeds=5)


if __name__ == "__main__":
    report(__doc__, [recipes, forms, scoring])
