"""Writes one training step of the peer in f32 and in bf16, for orch's bf16 to be judged against.

    python benches/precision_peer.py FOLDER [--device cpu] [--layers N]

The folder gets a random backbone of Qwen3-0.6B's shape, weights and a batch, in the layout of the
reference vectors' steps. There is no dropout, and no gate whose decisions rounding could flip.
"""

from __future__ import annotations

import argparse
import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from cover import MODALITIES, Architecture, Model, Objective, losses, presence
from decoder import Backbone
from inputs import write_backbone
from torch_peer import DTYPES, MOSI_DIMS, MOSI_FRAMES, random_batch

ARCHITECTURE = Architecture(MOSI_DIMS, MOSI_FRAMES, rank=16, dropout=0.0, lora_dropout=0.0)
OBJECTIVE = Objective(tau=None, lambda_uni=1.0)


class MatmulInF32(TorchDispatchMode):
    """Computes each bf16 matmul in f32 and rounds its result, as tensor cores do.

    On a CPU without bf16 instructions, PyTorch's own backward pass takes many minutes.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        is_matmul = func in (aten.mm.default, aten.bmm.default, aten.addmm.default)
        if is_matmul and args[0].dtype == torch.bfloat16:
            return func(*(x.float() for x in args), **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


def save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file({name: x.detach().float().cpu().contiguous() for name, x in tensors.items()}, path)


def main(folder: Path, device: str, layers: int | None) -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    backbone = folder / "backbone"
    write_backbone(backbone, layers)

    batch = random_batch(0, 14, device)
    weights: dict[str, torch.Tensor] = {}
    for name, dtype in DTYPES.items():
        model = Model(Backbone.load(str(backbone), dtype), ARCHITECTURE, "packed", False).to(device)
        if not weights:
            for key, parameter in model.trainable().items():
                if "lora_B" in key:  # at zero, A would have no gradient to compare
                    torch.nn.init.normal_(parameter, std=0.01)
            running = {key: x for key, x in model.named_buffers() if "running" in key}
            weights = {key: x.clone() for key, x in (model.trainable() | running).items()}
        model.load_state_dict(weights, strict=False)
        parts, outputs = losses(model.train(), batch, OBJECTIVE)
        with MatmulInF32() if device == "cpu" else nullcontext():
            parts["total"].backward()
        results = {key: p.grad for key, p in model.trainable().items() if p.grad is not None}
        results |= {f"output.{key}": outputs[key] for key in ("y", "y_main", "y_aux")}
        save(results, folder / f"{name}.safetensors")

    data = {"y": batch.y, "mask": presence(batch.keys, batch.y.device).T}
    for letter, features, labels in zip(MODALITIES, batch.x, batch.y_uni):
        data |= {f"x.{letter}": features, f"y_{letter}": labels}
    save(data, folder / "batch.safetensors")
    save(weights, folder / "weights.safetensors")
    case = {"backbone": str(backbone), "dims": MOSI_DIMS, "T": MOSI_FRAMES, "lora_r": 16}
    cases = {"no_gate": asdict(OBJECTIVE) | {"mask": "mask"}}
    (folder / "cases.json").write_text(json.dumps(case | {"cases": cases}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, help="keep only this many of the decoder's layers")
    args = parser.parse_args()
    main(args.folder.resolve(), args.device, args.layers)
