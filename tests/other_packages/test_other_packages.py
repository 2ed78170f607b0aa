"""Against packages that are too large for the test extra. Scripts run with them on the path."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def run(script, folder, *installs, flags=()):
    for arguments in installs:
        command = [sys.executable, "-m", "pip", "install", "-q", "--target", folder, *arguments]
        subprocess.run(command, check=True)
    paths = [str(folder), str(HERE.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    subprocess.run([sys.executable, HERE / script, *flags], check=True, env=environment)


@pytest.mark.parametrize("script", ["fused_models.py", "audited_models.py"])
def test_their_models(script, tmp_path):
    run(
        script,
        tmp_path,
        ["transformers==4.57.6"],
        ["--no-deps", "recurrentgemma==1.0.1", "einops", "typeguard==2.13.3"],
        ["--no-deps", "diffusers==0.35.2", "importlib_metadata", "zipp"],
    )


TRAINERS = {
    "brax": "--no-deps brax==0.14.2 jaxopt ml-collections mujoco mujoco-core mujoco-mjx trimesh "
    "tensorboardx jinja2 markupsafe glfw pyopengl",
    "sbx": "--no-deps sbx-rl==0.28.0 stable-baselines3==2.9.2 gymnasium farama-notifications "
    "tfp-nightly dm-tree gast wrapt pandas six",
    "transformers": "transformers==4.57.6",
}


@pytest.mark.parametrize("name", TRAINERS)
def test_their_trainers_take_a_fused_model(name, tmp_path):
    if name == "sbx":
        pytest.importorskip("torch")
    run("fused_trainers.py", tmp_path, TRAINERS[name].split(), flags=[name])


def test_the_recipes_for_their_running_statistics(tmp_path):
    run(
        "running_statistics.py", tmp_path, ["--no-deps", "brax==0.14.2", "stable-baselines3==2.9.2"]
    )
