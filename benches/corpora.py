"""Random corpora in MMSA's format."""

import pickle
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def write_corpus(
    path: Path,
    sizes: dict[str, int],
    frames: int,
    widths: Iterable[int],
    unimodal: bool = True,
    protocol: int = 4,
    lists: bool = False,
) -> None:
    """Ids are `<split>-<index>`. With `unimodal` labels, no expert is trained."""
    random = np.random.default_rng(0)
    modalities = dict(zip(("text", "audio", "vision"), widths, strict=True))

    def split(name: str, size: int) -> dict[str, object]:
        fields: dict[str, object] = {"id": [f"{name}-{i}" for i in range(size)]}
        for key, width in modalities.items():
            features = random.standard_normal((size, frames, width), dtype=np.float32)
            fields[key] = features.tolist() if lists else features
        for suffix in ("", "_T", "_A", "_V") if unimodal else ("",):
            fields[f"regression_labels{suffix}"] = random.uniform(-3, 3, size)
        return fields

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        pickle.dump({name: split(name, size) for name, size in sizes.items()}, file, protocol)
