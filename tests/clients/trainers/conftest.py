"""Trainers against a real `logitline serve`. `make test-trainers` runs this folder."""

import os

import pytest
import torch

from tests.clients.trainers.runs import SMOL

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
torch.set_num_threads(1)  # on a busy machine, more would spin while they wait for each other


@pytest.fixture(scope="session")
def smol(serve):
    with serve({"model": SMOL}) as server:
        yield server
