"""An image classifier in Lightning, on scikit-learn's digits, with random shifts."""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()


class Shifted(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index].roll(torch.randint(-1, 2, (2,)).tolist(), (1, 2)), self.labels[index]


class Classifier(lightning.LightningModule):
    def __init__(self, width=32, learning_rate=3e-3):
        super().__init__()
        self.save_hyperparameters()
        stages = [
            nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
            for inputs in (1, width, width)
        ]
        self.net = nn.Sequential(*stages, nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * width, 10))
        self.accuracy = MulticlassAccuracy(10)

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        scores = self(batch[0])
        self.accuracy(scores, batch[1])
        self.log_dict(
            {"val_loss": nn.functional.cross_entropy(scores, batch[1]), "val_accuracy": self.accuracy}
        )

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.learning_rate)


digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
callbacks = [EarlyStopping("val_loss", patience=8), ModelCheckpoint(monitor="val_loss")]
trainer = lightning.Trainer(max_epochs=args.epochs, callbacks=callbacks, log_every_n_steps=10)
trainer.fit(
    Classifier(),
    DataLoader(Shifted(images[:1408], labels[:1408]), batch_size=128, shuffle=True),
    DataLoader(TensorDataset(images[1408:], labels[1408:]), batch_size=128),
)
print("Accuracy:", trainer.callback_metrics["val_accuracy"].item())
