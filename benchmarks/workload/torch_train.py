"""torch_train.py LOOP TIMES_FILE: plain PyTorch. It appends the time of each optimizer's step to the file.

LOOP is hand, lightning or trainer. A batch is made of MICRO_BATCHES, which DDP shares out. Reading one takes
READ_SECONDS. With a CHECKPOINTS folder, `trainer` resumes from it, and saves and ends once it has a `stop`.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset

loop, times_file = sys.argv[1:3]
WORLD, MICRO_BATCHES = int(os.getenv("WORLD_SIZE", "1")), int(os.getenv("MICRO_BATCHES", "1"))
READ_SECONDS, ROWS = float(os.getenv("READ_SECONDS", "0")), int(os.getenv("ROWS", "256"))


def note_step(*_):
    if os.getenv("RANK", "0") == "0":
        with open(times_file, "a") as file:
            print(time.time(), file=file)


class Images(Dataset):
    def __len__(self):
        return 10**6

    def __getitems__(self, indexes):
        time.sleep(READ_SECONDS)
        return torch.randn(len(indexes), 3, 16, 16), torch.tensor(indexes) % 10


def images():
    return DataLoader(Images(), ROWS // MICRO_BATCHES, collate_fn=tuple)


def cnn():
    stages = [each for n in (3, 64, 64, 64, 64) for each in (nn.Conv2d(n, 64, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def hand():
    model = cnn()
    optimizer = torch.optim.AdamW(model.parameters())
    for number, (rows, labels) in enumerate(images(), 1):
        (nn.functional.cross_entropy(model(rows), labels) / MICRO_BATCHES).backward()
        if not number % MICRO_BATCHES:
            optimizer.step()
            optimizer.zero_grad()


def lightning():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = cnn()

        def training_step(self, batch, index):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        devices=WORLD, max_epochs=1, accumulate_grad_batches=MICRO_BATCHES // WORLD, **quiet
    )
    trainer.fit(Classifier(), images())


def trainer():
    import transformers

    folder = Path(os.getenv("CHECKPOINTS", "out"))

    class Stopper(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = (folder / "stop").exists()

    config = transformers.GPT2Config(vocab_size=2000, n_embd=192, n_layer=4, n_head=4, n_positions=128)
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=8, gradient_accumulation_steps=4 // WORLD, max_steps=10**6,
        save_strategy="no", disable_tqdm=True, use_cpu=True, ddp_find_unused_parameters=False,
    )  # fmt: skip
    data = [{"input_ids": each, "labels": each} for each in torch.randint(2000, (4096, 128))]
    model = transformers.GPT2LMHeadModel(config)
    fitting = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Stopper()])
    fitting.train(resume_from_checkpoint=next(map(str, folder.glob("checkpoint-*")), None))


register_optimizer_step_post_hook(note_step)
{"hand": hand, "lightning": lightning, "trainer": trainer}[loop]()
