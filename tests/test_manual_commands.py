"""Every `megalign` command in the manual has valid settings, and those of the guides run on tiny models."""

import math
import re
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from typer.main import get_command

from megalign import UserError
from megalign.cli.main import app
from megalign.cluster.allocation import Allocation
from megalign.config.eval_loading import load_eval_run
from megalign.config.loading import load_run, read_user_settings
from megalign.serving.settings import load_worker
from tests.models import save_tiny
from tests.ranks import on_ranks
from tests.runs import metrics_of
from tests.templates import save_with_template

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text(encoding="utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
COMMANDS = get_command(app).commands
GUIDES = [
    "README",
    "agents",
    "data",
    "environment_example",
    "environments",
    "evaluation",
    "generation",
    "iterative_dpo",
    "lora",
    "methods",
    "offline",
    "online",
    "openenv",
    "parallelism",
    "quantization",
    "recipes",
    "rewards",
    "tools",
]
"""The pages whose commands are run. tests/test_migrating.py runs the walkthrough from verl."""
EARLIER_COMMANDS = {"evaluation": ["megalign train recipes/dpo.yaml output=runs/dpo"]}
"""The commands of other pages on whose results a guide builds."""
NEEDS_A_SERVICE = re.compile(r"^(make|source|pip) |^megalign submit |rollout\.(urls|engine)=")
"""The lines that install packages, or that need SLURM or a generation server."""


def shell_lines(page):
    """Return the lines of the page's untagged code blocks that have a megalign command, with continuations joined."""
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page, re.DOTALL | re.MULTILINE)
    scripts = [text for language, text in blocks if not language and "megalign " in text]
    return [line.strip() for script in scripts for line in script.replace("\\\n", " ").splitlines()]


def megalign_commands(page):
    """Return the arguments of each megalign command, also of one under `srun`, `torchrun` or `$(...)`."""
    commands = []
    for line in shell_lines(page):
        # A line with `[key=value ...]` or `RUN` describes the syntax, and is not a command.
        if not re.search(r"\[key=value|\bRUN\b", line):
            words = shlex.split(re.sub(r"^\w+=\$\((.*)\)", r"\1", line), comments=True)
            if "megalign" in words and words[:2] != ["docker", "build"]:
                commands.append(words[len(words) - words[::-1].index("megalign") :])
    return commands


def write_files(page, folder):
    """Link to the recipes and the examples, and write each code block that starts with its file's name."""
    for name in ("recipes", "examples"):
        (folder / name).symlink_to(ROOT / name)
    for text, name in re.findall(r"```\w+\n(# (\S+\.\w+)\n.*?)```", page, re.DOTALL):
        (folder / name).write_text(text)


def check(name, *arguments):
    """Parse a command's flags and validate its settings, as the command does. Return its run, if it has one."""
    given = COMMANDS[name].make_context(name, list(arguments)).params
    source, overrides = given.get("source"), given.get("overrides") or []
    match name:
        case "train" | "inspect" | "verify" | "plan":
            run = load_run(source, overrides, needs_data=name != "plan")
        case "eval":
            run = load_eval_run(source, overrides)
        case "submit":
            run = Allocation.from_settings(read_user_settings(source, overrides), given["nodes"]).run
        case "score":
            run = load_run("tool_reward", overrides, needs_data=False)
        case "serve":
            run = load_worker(given["kind"], overrides).run
        case _:
            return None
    assert run.output or name not in ("train", "score"), "the command has no output"
    return run


@pytest.mark.parametrize("name", sorted(name for name, page in PAGES.items() if megalign_commands(page)))
def test_every_command_of_a_page_has_valid_flags_and_settings(name, tmp_path, monkeypatch):
    write_files(PAGES[name], tmp_path)
    monkeypatch.chdir(tmp_path)
    if name in EARLIER_COMMANDS:
        # The earlier run would have left its settings here.
        Path("runs/dpo").mkdir(parents=True)
        Path("runs/dpo/config.yaml").symlink_to(ROOT / "recipes/dpo.yaml")
    for command in megalign_commands(PAGES[name]):
        check(*command)
        shipped = re.findall(r"(?<![\w/])(?:recipes|examples)/[\w./-]+", " ".join(command))
        assert [path for path in shipped if not Path(path).exists()] == []


def test_a_command_is_found_under_a_launcher_and_its_mistyped_key_is_refused():
    page = "```\njob=$(srun -N 1 megalign train sft model=m \\\n  optim.rate=1)  # a comment\n```\n"
    (command,) = megalign_commands(page)
    assert command == ["train", "sft", "model=m", "optim.rate=1"]
    with pytest.raises(UserError, match=r"optim\.rate"):
        check(*command)


@pytest.fixture(scope="module")
def tiny_hub(tmp_path_factory):
    """A folder with a tiny random model at the path of each published model that the guides name."""
    hub = tmp_path_factory.mktemp("hub")
    for seed, size in enumerate(["135M", "360M"]):
        save_tiny(hub / f"HuggingFaceTB/SmolLM2-{size}-Instruct", "llama", seed, max_position_embeddings=2048)
    classifier = hub / "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    save_tiny(classifier, "llama", labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}, num_hidden_layers=1)
    save_with_template(hub / "Qwen/Qwen3-0.6B", "qwen3", num_hidden_layers=1)
    return hub


def run_lines(folder, lines):
    """Run shell lines in `folder`. A megalign command runs in this rank, and trains for only one step."""
    with chdir(folder):
        for line in lines:
            program, *arguments = shlex.split(line, comments=True)
            if program == "megalign":
                one_step = ["train.steps=1"] if arguments[0] == "train" else []
                assert not get_command(app).main([*arguments, *one_step], standalone_mode=False), line
            elif program == "python":
                subprocess.run([sys.executable, *arguments], check=True)
            else:
                subprocess.run(line, shell=True, check=True)


@pytest.fixture
def page(name):
    """The text of a guide. That of OpenEnv has the URL of a server that this fixture starts."""
    if name == "online":
        pytest.importorskip("reasoning_gym")
    if name != "openenv":
        yield PAGES[name]
        return
    from tests.rollout.open_env_server import serving

    with serving(sessions=32) as url:
        text, count = re.subn(r'url = "http\S+"', f'url = "{url}"', PAGES[name])
        assert count == 1
        yield text


@pytest.mark.full
@pytest.mark.parametrize("name", GUIDES)
def test_the_commands_of_a_guide_run_on_tiny_models(name, page, tiny_hub, tmp_path, monkeypatch):
    write_files(page, tmp_path)
    for owner in tiny_hub.iterdir():
        (tmp_path / owner.name).symlink_to(owner)
    # The README asks the reader to write this file.
    (tmp_path / "pairs.jsonl").symlink_to(ROOT / "recipes/pairs.jsonl")

    lines = [line for line in EARLIER_COMMANDS.get(name, []) + shell_lines(page) if not NEEDS_A_SERVICE.search(line)]
    on_two_ranks = [line for line in lines if "parallel.pp=2" in line]
    for layout, group in [({}, [line for line in lines if line not in on_two_ranks]), ({"pp": 2}, on_two_ranks)]:
        if group:
            on_ranks(layout, run_lines, tmp_path, group)

    monkeypatch.chdir(tmp_path)
    for line in lines:
        program, command, *arguments = shlex.split(line, comments=True)
        if program == "megalign" and command in ("train", "eval", "score"):
            output = Path(check(command, *arguments).output)
            if command == "train":
                losses = [each["loss"] for each in metrics_of(output) if "loss" in each]
                assert losses and all(map(math.isfinite, losses)), line
                assert (output / "model/model.safetensors").is_file(), line
            else:
                assert (output / "answers.jsonl" if command == "eval" else output).read_text(), line
