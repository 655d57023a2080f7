"""Random inputs of the paper's sizes, for benchmarks that go through files.

python benches/inputs.py CORPUS.pkl BACKBONE_FOLDER
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel

from corpora import write_corpus
from decoder import SHAPES
from torch_peer import GOLDEN, MOSI_DIMS, MOSI_FRAMES

MOSI_SPLITS = {"train": 1284, "valid": 229, "test": 686}


def write_backbone(folder: Path, layers: int | None = None) -> None:
    """Qwen3-0.6B's layers with random weights, and the small tokenizer of the reference vectors."""
    shape = SHAPES["qwen3-0.6b"] | {"vocab_size": 512}
    if layers is not None:
        shape["num_hidden_layers"] = layers
    config = AutoConfig.for_model(**shape)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModel.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(GOLDEN / "backbones" / "qwen3" / name, folder)


if __name__ == "__main__":
    write_corpus(Path(sys.argv[1]), MOSI_SPLITS, MOSI_FRAMES, MOSI_DIMS.values())
    write_backbone(Path(sys.argv[2]))
