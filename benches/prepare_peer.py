"""The NumPy and PyTorch peer of orch's ``prepare`` stage, and a pickle to time both on.

``make OUT.pkl [--scale S]`` writes a random corpus with the shapes and types of CMU-MOSEI's
``aligned_50.pkl`` (4.3 GiB at scale 1). ``time IN.pkl OUT.pt`` preprocesses a pickle into the
authors' processed format. Each prints one line of JSON.
"""

import argparse
import json
import os
import pickle
import resource
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

SAMPLES = {"train": 16326, "valid": 1871, "test": 4659}
STEPS = 50
FIELDS = {"t": "text", "a": "audio", "v": "vision"}
WIDTHS = {"t": 768, "a": 74, "v": 35}
LABEL_RANGE = [-3.0, 3.0]
# Samples pooled in one call: enough to keep PyTorch's threads busy, few enough to stay in cache.
BATCH = 64

Split = dict[str, Any]


def random_split(name: str, count: int, random: np.random.Generator) -> Split:
    lengths = np.clip(random.gamma(4.0, 6.0, count).astype(np.int64), 3, STEPS)
    mask = np.arange(STEPS) < lengths[:, None]
    audio = random.normal(5.0, 20.0, (count, STEPS, WIDTHS["a"])) * mask[..., None]
    # Like the real file's, its audio has a few infinities.
    audio[::97, 0, 7] = -np.inf
    tokens = random.integers(1000, 30000, (count, STEPS)) * mask
    return {
        "id": [f"{name}{index // 7:06d}$_${index % 7}" for index in range(count)],
        "raw_text": np.array(["word " * length for length in lengths]),
        "text": random.standard_normal((count, STEPS, WIDTHS["t"]), dtype=np.float32),
        "text_bert": np.stack([tokens, mask, np.zeros_like(tokens)], axis=1),
        "audio": audio,
        "vision": random.normal(0.0, 1.0, (count, STEPS, WIDTHS["v"])) * mask[..., None],
        "regression_labels": random.integers(-9, 10, count).astype(np.float32) / 3,
    }


def make(out: Path, scale: float) -> dict[str, float]:
    random = np.random.default_rng(0)
    counts = {name: max(2, round(count * scale)) for name, count in SAMPLES.items()}
    corpus = {name: random_split(name, count, random) for name, count in counts.items()}
    with out.open("wb") as file:
        pickle.dump(corpus, file, protocol=4)
    return {"samples": sum(counts.values()), "bytes": out.stat().st_size}


def lengths_of(split: Split, modality: str) -> NDArray[np.int64]:
    count, steps, _ = split[FIELDS[modality]].shape
    if modality == "t" and "text_bert" in split:
        lengths = split["text_bert"][:, 1].sum(axis=1)
    else:
        lengths = split.get(f"{FIELDS[modality]}_lengths", np.full(count, steps))
    return np.clip(np.asarray(lengths, dtype=np.int64), 1, steps)


def pooling(length: int, frames: int) -> torch.Tensor:
    """The frames × length matrix of adaptive average pooling."""
    return torch.nn.functional.adaptive_avg_pool1d(torch.eye(length), frames).T


def resampled(split: Split, modality: str, frames: int) -> torch.Tensor:
    """Pool the samples of each length together, as one matrix product a batch."""
    raw = torch.from_numpy(split[FIELDS[modality]])
    lengths = torch.from_numpy(lengths_of(split, modality))
    out = torch.empty(len(raw), frames, raw.shape[2])
    for length in set(lengths.tolist()):
        matrix = pooling(length, frames)
        for batch in (lengths == length).nonzero().flatten().split(BATCH):
            rows = raw[batch, :length].float().nan_to_num_(0.0, 0.0, 0.0)
            out[batch] = rows if length == frames else matrix @ rows
    return out


def preprocess(corpus: dict[str, Split], frames: int) -> dict[str, Any]:
    out: dict[str, Any] = {
        name: {
            "y": torch.tensor(np.asarray(corpus[name]["regression_labels"], dtype=np.float32)),
            "id": [str(sample) for sample in corpus[name]["id"]],
        }
        for name in SAMPLES
    }
    for name in SAMPLES:
        out[name]["t"] = resampled(corpus[name], "t", frames).clamp_(-40, 40).half()
    for modality in "av":
        pooled = {name: resampled(corpus[name], modality, frames) for name in SAMPLES}
        rows = pooled["train"].flatten(0, 1)
        mean, deviation = rows.mean(0), rows.std(0).clamp_(min=1e-3)
        for name, values in pooled.items():
            out[name][modality] = values.sub_(mean).div_(deviation).clamp_(-10, 10).half()
    dims = {modality: out["train"][modality].shape[2] for modality in FIELDS}
    out["meta"] = {"dataset": "mosei", "label_range": LABEL_RANGE, "T": frames, "dims": dims}
    return out


def timed(source: Path, out: Path, frames: int) -> dict[str, float]:
    start = time.perf_counter()
    with source.open("rb") as file:
        corpus = pickle.load(file)
    loaded = time.perf_counter()
    processed = preprocess(corpus, frames)
    computed = time.perf_counter()
    with out.open("wb") as target:
        torch.save(processed, target)
        # orch's file is on the disk before it is used, so this one must be too.
        target.flush()
        os.fsync(target.fileno())
    end = time.perf_counter()
    return {
        "seconds": end - start,
        "load_seconds": loaded - start,
        "compute_seconds": computed - loaded,
        "save_seconds": end - computed,
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "threads": torch.get_num_threads(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    maker = commands.add_parser("make", help="write a random pickle of CMU-MOSEI's size")
    maker.add_argument("out", type=Path)
    maker.add_argument("--scale", type=float, default=1.0, help="multiplies the sample counts")
    timer = commands.add_parser("time", help="preprocess a pickle that you trust")
    timer.add_argument("source", type=Path)
    timer.add_argument("out", type=Path)
    timer.add_argument("--frames", type=int, default=STEPS)
    args = parser.parse_args()
    if args.command == "make":
        print(json.dumps(make(args.out, args.scale)))
    else:
        print(json.dumps(timed(args.source, args.out, args.frames)))


if __name__ == "__main__":
    main()
