from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings
from transformers.utils import logging

from tests.models import save_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
logging.disable_progress_bar()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, made once for each set of arguments."""
    return cache(lambda family="llama", **options: save_tiny(tmp_path_factory.mktemp(family), family, **options))


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data is not beside the repository")
    return folder
