import os
from pathlib import Path

import pytest

# Tests run two at a time and start ranks of their own.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


@pytest.fixture(scope="session")
def samples():
    """The folder of real driving samples, which are not ours to distribute."""
    if not os.environ.get("TOKENDRIVE_SAMPLES"):
        pytest.skip("set TOKENDRIVE_SAMPLES to the folder of real samples")
    return Path(os.environ["TOKENDRIVE_SAMPLES"])
