"""Write the pickles and processed.pt beside this script, and views.pt for the crate formats.

Run it once under NumPy 1, and once under NumPy 2 with PyTorch. Every file in ``same/`` spells the
corpus of ``plain()`` in another way; every file in ``refused/`` has one mistake.
"""

import collections
import datetime
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
Split = dict[str, Any]


def plain() -> dict[str, Split]:
    random = np.random.RandomState(0)

    def split(count: int) -> Split:
        bert = np.ones((count, 3, 4), dtype=np.int64)
        bert[0, 1, 2:] = 0
        return {
            "id": np.array([str(250 + 3 * index) for index in range(count)]),
            "text": random.randn(count, 4, 3).astype(np.float32),
            "audio": random.randn(count, 5, 2).astype(np.float32),
            "vision": random.randint(-9, 9, (count, 2, 3)).astype(np.float32),
            "text_bert": bert,
            "audio_lengths": random.randint(1, 6, count),
            "regression_labels": random.uniform(-1, 1, count).astype(np.float32),
        }

    return {"train": split(3), "valid": split(2), "test": split(2)}


def each(**changes: Callable[[Any], Any]) -> dict[str, Split]:
    """The plain corpus with these fields changed in every split."""
    return {
        name: {key: changes.get(key, lambda value: value)(value) for key, value in split.items()}
        for name, split in plain().items()
    }


def changed(name: str, **fields: object) -> dict[str, Split]:
    """The plain corpus with these fields replaced in one split."""
    corpus = plain()
    corpus[name].update(fields)
    return corpus


class Call:
    """Python would call ``print`` on loading this."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (print, ("called",))


def with_extra_objects() -> dict[str, Any]:
    corpus: dict[str, Any] = collections.OrderedDict(plain())
    loop: list[Any] = []
    loop.append((loop,))
    corpus["train"]["notes"] = [
        *(Call(), loop, {1, 2}, frozenset("a"), 10**30, 1j, "\ud800", bytearray(b"x")),
        *(datetime.date(2020, 1, 1), collections.deque([1]), collections.Counter("aab")),
        *(np.zeros(2, dtype=[("a", "f4")]), np.ma.array([1.0]), np.datetime64("2020")),
    ]
    corpus["valid"] = collections.defaultdict(list, corpus["valid"], vision_lengths=None)
    corpus["pool"] = {key: value[:0] for key, value in corpus["test"].items()}
    # The test split is first written under a key that nobody reads, and then referred to.
    return {"alias": corpus["test"], **corpus}


def same() -> dict[str, Any]:
    return {
        "dtypes": each(
            text=lambda a: a.astype(np.float64),
            audio=lambda a: a.astype(">f4"),
            vision=lambda a: a.astype(np.int32),
            text_bert=lambda a: a.astype(np.float16),
            id=lambda a: a.astype(np.int64),
        ),
        "orders": each(
            text=np.asfortranarray,
            audio=lambda a: a.transpose(1, 0, 2).copy().transpose(1, 0, 2),
            regression_labels=lambda a: a[:, None],
            id=lambda a: a.astype(object),
        ),
        "lists": each(text=np.ndarray.tolist, audio=list, audio_lengths=tuple, id=list),
        "floats": each(
            audio=lambda a: a.astype(object),
            vision=lambda a: [[[int(row[0]), *row[1:]] for row in rows] for rows in a.tolist()],
            regression_labels=np.ndarray.tolist,
        ),
        "scalars": each(regression_labels=list, id=lambda a: [int(name) for name in a]),
        "extra_objects": with_extra_objects(),
    }


def refused() -> dict[str, Any]:
    zeros = np.zeros(2, dtype=np.float32)
    return {
        "label_outside": changed("test", regression_labels=[0.5, 2.5]),
        "label_nan": changed("test", regression_labels=[0.5, float("nan")]),
        "few_labels": changed("train", regression_labels=zeros),
        "few_features": changed("train", audio=np.zeros((2, 5, 2))),
        "few_lengths": changed("train", audio_lengths=[1, 2]),
        "other_width": changed("valid", vision=np.zeros((2, 2, 4))),
        "ragged": changed("valid", audio=[np.zeros((5, 2)), np.zeros((4, 2))]),
        "repeated_id": changed("valid", id=["a", "a"]),
        "one_unimodal": changed("valid", regression_labels_T=zeros),
        "unknown_call": changed("valid", text=Call()),
        "expanding": changed("valid", text=[[np.zeros(1000)] * 1000] * 1000),
        "empty_split": {**plain(), "valid": {}},
        "no_split": {"train": plain()["train"], "test": plain()["test"]},
    }


def dump(value: object, name: str, protocol: int) -> None:
    path = HERE / f"{name}.pkl"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(pickle.dumps(value, protocol))


def write_tensors() -> None:
    import torch

    grid = torch.arange(12.0).reshape(3, 4)
    tensors = collections.OrderedDict(
        grid=grid,
        transposed=grid.T,
        window=grid[1:, 1::2],
        repeated=grid[2, :2].expand(2, 2),
        bfloat16=torch.tensor([3.0, -256.0], dtype=torch.bfloat16),
        count=torch.tensor(7),
        parameter=torch.nn.Parameter(torch.ones(1)),
        nothing=torch.zeros(0, 3),
    )
    torch.save(tensors, HERE.parents[3] / "formats/tests/files/views.pt")
    split = {"id": ["a", "b"], "y": grid[0, :2], **dict.fromkeys("tav", grid.half().view(2, 3, 2))}
    meta = {"label_range": [-1.0, 1.0], "T": 3}
    torch.save({**dict.fromkeys(plain(), split), "meta": meta}, HERE / "processed.pt")


def main() -> None:
    major = np.__version__[0]
    for protocol in (2, 3, 4, 5):
        dump(plain(), f"same/plain_numpy{major}_protocol{protocol}", protocol)
    if major == "1":
        return
    for name, corpus in same().items():
        for protocol in (2, 5):
            dump(corpus, f"same/{name}_protocol{protocol}", protocol)
    for name, corpus in refused().items():
        dump(corpus, f"refused/{name}", 4)
    write_tensors()


if __name__ == "__main__":
    main()
