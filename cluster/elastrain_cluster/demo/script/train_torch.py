"""An ordinary PyTorch script. Nothing in it knows about Elastrain."""

import argparse

import torch
from sklearn import datasets, model_selection
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

digits = datasets.load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
x, x_test, y, y_test = model_selection.train_test_split(images, labels, test_size=0.2)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, padding=1),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Dropout(0.3),
    nn.Linear(512, 64),
    nn.ReLU(),
    nn.Linear(64, 10),
)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(args.epochs):
    for batch, wanted in DataLoader(TensorDataset(x, y), batch_size=128, shuffle=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), wanted)
        loss.backward()
        optimizer.step()
    print(f"Epoch {epoch + 1}: loss {loss.item():.4f}")

with torch.no_grad():
    print("Test accuracy:", (model.eval()(x_test).argmax(1) == y_test).float().mean().item())
torch.save(model.state_dict(), "model.pt")
