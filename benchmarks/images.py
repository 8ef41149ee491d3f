"""Measure training on images: its speed and its losses against TRL's, and its memory as the dataset grows."""

import argparse
import os
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.growth import run_memory
from benchmarks.race import Race, write_rows
from benchmarks.speed import COLUMNS, EIGHT, ONE, TWO, against_other_settings, against_trl, profile
from examples.pictures.make_data import COLOURS, SIDE, draw
from megalign.config.loading import load_run
from megalign.platform.launch import start_ranks
from tests.vision import picture, save_tiny_vision

MODEL, ANSWER_TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 32
# Both sides turn a picture into one tile of 64 tokens, and neither trains the tower.
COMMON = {"ours": {"data.max_image_tokens": 64}, "image_side": SIDE, "new_tokens": ANSWER_TOKENS}
RACES = {
    "sft": Race("SFT, one image a row", "sft", 4, [ONE, TWO], **COMMON),
    "dpo": Race("DPO, one image a row", "dpo", 2, [ONE, TWO], lead=3, **COMMON),
    "update": Race("GRPO update, 8 answers to one image", "grpo", 1, [EIGHT, ONE], generates=False, lead=5, **COMMON),
}


def write_image_rows(folder: Path, method: str, count: int) -> None:
    """Write rows that each have a picture of their own. An answer has `ANSWER_TOKENS` tokens before its turn ends."""
    rng, tokenizer, rows = random.Random(0), AutoTokenizer.from_pretrained(MODEL), []

    def answer() -> list[dict]:
        text = " ".join(f"There is a {rng.choice(COLOURS)} {rng.choice(['circle', 'square'])}." for _ in range(8))
        opening = rng.choice(["First,", "Well,", "Look:", "So,", "Now,"])
        tokens = tokenizer.encode(f"{opening} {text}", add_special_tokens=False)[:ANSWER_TOKENS]
        return [{"role": "assistant", "content": tokenizer.decode(tokens)}]

    for number in range(count):
        draw(rng, rng.choices(COLOURS, k=6)).save(path := folder / f"{number}.png")
        row = {"images": [str(path)], "prompt": [{"role": "user", "content": "Describe this picture in detail."}]}
        answers = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "grpo": []}[method]
        rows.append(row | {key: answer() for key in answers})
    write_rows(folder, rows)


def memory() -> None:
    """Train a tiny model for one epoch. Its pictures are noise, so that keeping their files would show too."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    print("\n| images | peak memory, MB |\n|---|---|")
    for count in (100, 1000):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            model = save_tiny_vision(folder / "model", "idefics3")
            for number in range(count):
                (folder / f"{number}.png").write_bytes(picture(number, (SIDE, SIDE)))
            write_rows(
                folder, [{"images": [f"{n}.png"], "prompt": "What?", "completion": "Noise."} for n in range(count)]
            )
            settings = [f"model={model}", f"data.train={folder / 'rows.jsonl'}", f"data.cache={folder / 'tokens'}"]
            run = load_run("sft", [*settings, f"output={folder / 'run'}", "train.batch_size=10"])
            print(f"| {count:,} | {start_ranks(1, run_memory, run)[0]:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=[*RACES, "memory"], default=[*RACES, "memory"])
    parser.add_argument("--steps", type=int, default=4, help="the first is not counted")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--other-peers", action="store_true", help="try TRL's other settings instead")
    instead.add_argument("--profile", action="store_true", help="say where megalign's last step goes instead")
    args = parser.parse_args()

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.stdout.reconfigure(line_buffering=True)
    measure = (
        profile
        if args.profile
        else against_other_settings
        if args.other_peers
        else partial(against_trl, with_unshared=False)
    )
    print(f"| | {' | '.join(COLUMNS[:-1])} |\n{'|---' * len(COLUMNS)}|")
    agreed = []
    for race in (RACES[key] for key in args.rows if key in RACES):
        with tempfile.TemporaryDirectory() as name:
            write_image_rows(Path(name), race.method, args.steps * race.batch)
            agreed.append(measure(race, Path(name), MODEL, args.steps))
    if "memory" in args.rows:
        memory()
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
