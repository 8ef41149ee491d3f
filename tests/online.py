"""A task for tiny models, and the settings of online runs on it."""

import json
from pathlib import Path

from megalign.config.loading import load_run
from tests.models import write_rows
from tests.vision import picture

REWARDS = Path(__file__).with_name("reward_functions.py")
PROMPTS = ["a", "bc", "def", "g h", "ijklm", "n"]


def prompts_with_images(folder):
    """Write rows whose first two differ only in their pictures, and return the settings of a run on them."""
    for number, size in enumerate([(24, 16), (24, 16), (20, 40)]):
        (folder / f"{number}.png").write_bytes(picture(number, size))
    images = [["0.png"], ["1.png"], ["2.png", "0.png"], []]
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "what?", "images": names} for names in images])
    return ["data.prompts=null", f"data.train={rows}", f"rewards={REWARDS}:checksum", "train.batch_size=4"]


def online_run(method, model, output, *arguments, **layout):
    common = [f"model={model}", f"output={output}", f"data.prompts={json.dumps(PROMPTS)}", "precision=fp32"]
    common += [f"rewards={REWARDS}:ascii_share", "rollout.samples=4", "rollout.max_new_tokens=4", "train.batch_size=3"]
    common += ["train.steps=3", "optim.lr=1e-2"]
    return load_run(method, [*common, *(f"parallel.{key}={size}" for key, size in layout.items()), *arguments])
