"""A method for own-method.toml: one ridge regression for each pattern, on features' means."""

import json
import os
import sys

import numpy as np
from numpy.typing import NDArray

PATTERNS = ["TAV", "TA", "TV", "AV", "T", "A", "V"]

# ORCH_CORPUS is a safetensors file, so `safetensors.torch.load_file` reads it too.
raw = np.memmap(os.environ["ORCH_CORPUS"], mode="r")
start = 8 + int.from_bytes(bytes(raw[:8]), "little")
header = json.loads(bytes(raw[8:start]))
ids = json.loads(header["__metadata__"]["corpus"])["ids"]


def tensor(name: str) -> NDArray[np.floating]:
    entry = header[name]
    first, last = (start + offset for offset in entry["data_offsets"])
    dtype = {"F16": np.float16, "F32": np.float32}[entry["dtype"]]
    return raw[first:last].view(dtype).reshape(entry["shape"])


# Under permanent missingness, what a sample lacks is zero, and `<split>.mask` says what that is.
means = {(s, m): tensor(f"{s}.{m.lower()}").mean(axis=1, dtype=float) for s in ids for m in "TAV"}


def inputs(split: str, pattern: str) -> NDArray[np.floating]:
    return np.hstack([means[split, m] for m in pattern] + [np.ones((len(ids[split]), 1))])


with open(os.environ["ORCH_PREDICTIONS"], "w") as out:
    for pattern in PATTERNS:
        x = inputs("train", pattern)
        penalty = float(sys.argv[1]) * np.eye(x.shape[1])
        weights = np.linalg.solve(x.T @ x + penalty, x.T @ tensor("train.y"))
        for split in ["valid", "test"]:
            for name, pred in zip(ids[split], inputs(split, pattern) @ weights, strict=True):
                row = {"split": split, "id": name, "pattern": pattern, "pred": float(pred)}
                print(json.dumps(row), file=out)
