"""Random inputs of the paper's sizes, for benchmarks that go through files.

python benches/inputs.py CORPUS.pkl BACKBONE_FOLDER
"""

from __future__ import annotations

import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from decoder import SHAPES
from torch_peer import GOLDEN, MOSI_DIMS, MOSI_FRAMES

MOSI_SPLITS = {"train": 1284, "valid": 229, "test": 686}


def write_corpus(path: Path) -> None:
    """An MMSA pickle of MOSI's size. It has unimodal labels, so that no expert is trained."""
    random = np.random.default_rng(0)

    def split(name: str, size: int) -> dict[str, object]:
        fields: dict[str, object] = {"id": [f"{name}-{i}" for i in range(size)]}
        for key, width in zip(("text", "audio", "vision"), MOSI_DIMS.values()):
            fields[key] = random.standard_normal((size, MOSI_FRAMES, width), dtype=np.float32)
        for suffix in ("", "_T", "_A", "_V"):
            fields[f"regression_labels{suffix}"] = random.uniform(-3, 3, size)
        return fields

    path.write_bytes(pickle.dumps({name: split(name, n) for name, n in MOSI_SPLITS.items()}))


def write_backbone(folder: Path) -> None:
    """Qwen3-0.6B's layers with random weights, and the small tokenizer of the reference vectors."""
    config = AutoConfig.for_model(**SHAPES["qwen3-0.6b"] | {"vocab_size": 512})
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModel.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(GOLDEN / "backbones" / "qwen3" / name, folder)


if __name__ == "__main__":
    write_corpus(Path(sys.argv[1]))
    write_backbone(Path(sys.argv[2]))
