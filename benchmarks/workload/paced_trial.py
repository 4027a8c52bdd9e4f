"""Stands in for a trial on devices: it sleeps through each epoch, for less long on more workers."""

import json
import os
import sys
import time
from pathlib import Path

import elastrain

EPOCHS, EPOCH_SECONDS, SERIAL_SHARE = 50, 1.0, 0.1

quality = float(sys.argv[1].removeprefix("--quality="))
saved = Path(os.environ["ELASTRAIN_CHECKPOINT_DIR"], "epoch")
for epoch in range(json.loads(saved.read_text()) + 1 if saved.exists() else 1, EPOCHS + 1):
    time.sleep(EPOCH_SECONDS * (SERIAL_SHARE + (1 - SERIAL_SHARE) / int(os.environ["WORLD_SIZE"])))
    if elastrain.is_chief():
        elastrain.report(step=epoch, val_loss=quality + 1 / epoch)
        saved.with_suffix(".new").write_text(str(epoch))
        saved.with_suffix(".new").replace(saved)
