import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_one_top_level_name_and_trains_outside_the_checkout(here):
    shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    install = "-m pip install --quiet --no-deps --no-index --no-build-isolation --target site ./copy"
    subprocess.run([sys.executable, *install.split()], check=True)
    shutil.rmtree("copy")
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"bin", "callboard"}

    code = "import callboard as c; c.train('ppo', 'CartPole-v1', steps=1, actors=0); print(c.__file__)"
    found = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": "site"}, text=True
    )
    assert Path(found.strip()).resolve().is_relative_to(here / "site")
    assert Path("runs/ppo-CartPole-v1-1/policy.safetensors").exists()
