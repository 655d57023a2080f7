"""Times a unimodal expert's epoch in PyTorch, on one thread and at MOSI's size.

    python benches/expert_peer.py WIDTH

An epoch is its training steps and its validation, as in `orch bench --expert`.
"""

from __future__ import annotations

import json
import statistics
import sys
import time

import torch
from torch import Tensor, nn

TRAIN, VALID, FRAMES, BATCH, HIDDEN, DROPOUT = 1284, 229, 50, 64, 128, 0.3


class Expert(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.lstm = nn.LSTM(width, HIDDEN, batch_first=True, bidirectional=True)
        hidden = (nn.Dropout(DROPOUT), nn.Linear(2 * HIDDEN, HIDDEN), nn.ReLU())
        self.head = nn.Sequential(*hidden, nn.Dropout(DROPOUT), nn.Linear(HIDDEN, 1))

    def forward(self, x: Tensor) -> Tensor:
        prediction: Tensor = self.head(self.lstm(self.norm(x))[0].mean(1))
        return prediction[:, 0]


def main(width: int) -> None:
    torch.set_num_threads(1)
    model = Expert(width)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=1e-3)
    x, y = torch.randn(TRAIN + VALID, FRAMES, width), torch.randn(TRAIN)

    def epoch() -> float:
        start = time.perf_counter()
        model.train()
        for batch in torch.randperm(TRAIN).split(BATCH):
            optimiser.zero_grad()
            (model(x[batch]) - y[batch]).abs().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
        model.eval()
        with torch.no_grad():
            for features in x[TRAIN:].split(BATCH):
                model(features)
        return time.perf_counter() - start

    epoch()
    print(json.dumps({"epoch_s": statistics.median(epoch() for _ in range(3))}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
