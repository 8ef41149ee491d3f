import os
from functools import cache
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings
from transformers.utils import logging

from megalign.config.loading import load_run
from megalign.platform.memory import reduce_gc_frequency
from tests.models import save_tiny, sums, write_rows
from tests.vision import save_tiny_vision

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
logging.disable_progress_bar()
os.environ["WANDB_ERROR_REPORTING"] = "false"
reduce_gc_frequency()

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def preloaded_ranks():
    """Make the process that ranks fork from import `tests.preload` too, so that no rank has to."""

    def preload(context, modules):
        forkserver.set_forkserver_preload([*modules, "tests.preload"])

    with mock.patch.object(ForkServerContext, "set_forkserver_preload", preload):
        yield


@pytest.fixture(scope="session", autouse=True)
def own_token_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, made once for each set of arguments."""
    return cache(lambda family="llama", **options: save_tiny(tmp_path_factory.mktemp(family), family, **options))


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    """The folder of a tiny vision-language model, made once for each set of arguments."""
    return cache(lambda family="idefics3", seed=0: save_tiny_vision(tmp_path_factory.mktemp(family), family, seed))


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data is not beside the repository")
    return folder


@pytest.fixture
def run_in(tiny, tmp_path):
    """The settings of a small run of 7 rows in batches of 3, given the name of its folder."""

    def settings(name, *arguments, method="dpo", **layout):
        rows = tmp_path / f"{method}.jsonl"
        if not rows.exists():
            write_rows(rows, sums(7, pairs=method == "dpo"))
        common = [f"model={tiny()}", f"data.train={rows}", f"output={tmp_path / name}", "precision=fp32"]
        common += ["train.batch_size=3", "train.steps=4", "optim.lr=1e-3", "optim.weight_decay=0.1", "optim.clip=0.5"]
        return load_run(method, [*common, *(f"parallel.{key}={size}" for key, size in layout.items()), *arguments])

    return settings
