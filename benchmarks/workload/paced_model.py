"""paced_model.py TIMES_FILE: a PyTorch loop that sleeps for its device. The chief's is twice as fast."""

import os
import sys
import time

import torch
from torch import nn

ROWS, SECONDS_FOR_A_ROW = 192, 0.02


class Paced(nn.Linear):
    def forward(self, rows):
        time.sleep(len(rows) * SECONDS_FOR_A_ROW * (1 if os.environ["ELASTRAIN_CHIEF"] == "1" else 2))
        return super().forward(rows)


model = Paced(256, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    model(torch.randn(ROWS, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    with open(sys.argv[1], "a") as file:
        print(time.time(), file=file)
