"""The package as users install it, run from outside the checkout."""

import site
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(tiny, tmp_path, route):
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if route == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    run(programs / "pip", "install", "--no-deps", package)
    # Lend it the dependencies. The editable checkout is not among them: it is a .pth file, and those do not chain.
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    assert run(programs / "python", "-c", "import stillhouse; print(stillhouse.__file__)").startswith(str(packages))

    output = run(
        programs / "stillhouse", "demo", "--set", f"model.path={tiny}", "--set", "train.epochs=1", cwd=tmp_path
    )
    assert "Accuracy" in output
    assert (tmp_path / "stillhouse-demo/store/runs/demo/report.html").is_file()
