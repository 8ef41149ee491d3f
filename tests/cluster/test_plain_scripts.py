"""The scripts that need Docker or Pyxis, with a stand-in that prints its arguments. tests/slurm runs the others."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("script", "program", "first", "mount"),
    [
        ("launchers/ngc.sh", "docker", ["train"], "--volume={0}:{0}"),
        ("slurm/container.sbatch", "srun", [], "--container-mounts={0}:{0},{0}/cache:{0}/cache"),
    ],
)
def test_a_container_gets_the_working_directory_and_the_arguments_whole(script, program, first, mount, tmp_path):
    (directory := tmp_path / "a b").mkdir()
    (tmp_path / program).write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    (tmp_path / program).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "IMAGE": "own", "HF_HOME": f"{directory}/cache"}
    command = ["bash", ROOT / script, *first, "sft", "output=it's $x"]
    words = subprocess.check_output(command, cwd=directory, env=variables, text=True).splitlines()
    assert words[-4:] == ["megalign", "train", "sft", "output=it's $x"]
    assert mount.format(directory) in words
    variables["HF_DATASETS_CACHE"] = cache = f"{directory}/datasets"
    assert f"{cache}:{cache}" in subprocess.check_output(command, cwd=directory, env=variables, text=True)
