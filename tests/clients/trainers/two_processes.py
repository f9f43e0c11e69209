"""What torchrun starts for test_trl.py: URL MODEL FOLDER."""

import json
import sys
from pathlib import Path

from tests.clients.trainers.runs import tiny_trainer, train

url, model, folder = sys.argv[1:]
trainer = tiny_trainer(url, model, folder, settings={"per_device_train_batch_size": 4})
run = train(trainer)
report = {"rollouts": run.rollouts, "gaps": run.gaps}
Path(folder, f"{trainer.accelerator.process_index}.json").write_text(json.dumps(report))
