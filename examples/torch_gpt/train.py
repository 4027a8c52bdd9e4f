"""A small GPT in a loop written by hand, which learns the letters of Python's own manual."""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--width", type=int, default=128)
args = parser.parse_args()

CONTEXT, HEADS, LAYERS = 64, 4, 4
device = "cuda" if torch.cuda.is_available() else "cpu"
text = torch.tensor(list("\n".join(topics.values()).encode("ascii", "replace")))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before_attention, self.before_mixing = nn.LayerNorm(width), nn.LayerNorm(width)
        self.to_heads, self.from_heads = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, x):
        heads = self.to_heads(self.before_attention(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return x + self.mix(self.before_mixing(x))


class GPT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.letters, self.places = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, letters):
        return self.head(self.blocks(self.letters(letters) + self.places.weight[: letters.shape[1]]))


model = GPT(args.width).to(device)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=args.steps)
for step in range(args.steps):
    starts = torch.randint(len(text) - CONTEXT, (args.batch, 1))
    windows = text[starts + torch.arange(CONTEXT + 1)].to(device)
    loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

written = torch.tensor([list(b"The ")], device=device)
with torch.no_grad():
    for _ in range(120):
        odds = model.eval()(written[:, -CONTEXT:])[:, -1].softmax(-1)
        written = torch.cat([written, torch.multinomial(odds, 1)], 1)
print(repr(bytes(written[0].tolist()).decode()))
torch.save(model.state_dict(), "gpt.pt")
