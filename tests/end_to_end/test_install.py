import json
import shutil
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def test_without_a_compiler_the_install_succeeds_and_runs_on_pytorch(
    processes, tiny, flags, tmp_path
):
    source, target = tmp_path / "source", tmp_path / "installed"
    left_out = shutil.ignore_patterns("*.so", "node_modules", "build")
    for folder in ("fedpriv", "server", "clients"):
        shutil.copytree(PROJECT / folder, source / folder, symlinks=True, ignore=left_out)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, source)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    processes.run(*pip, "--target", target, source, CC="absent", CXX="absent")
    assert {path.name.split("-")[0] for path in target.iterdir()} == {"bin", "fedpriv"}

    command = [sys.executable, "-m", "fedpriv", "simulate", *flags(tiny), "--json"]
    facts = json.loads(processes.run(*command, PYTHONPATH=str(target)))
    assert facts["backend"] == "pytorch"
    assert any("PyTorch path" in note for note in facts["notes"])
    for path in (*PROJECT.glob("fedpriv/models/*"), PROJECT / "fedpriv/runs/public/prompts.txt"):
        assert (target / path.relative_to(PROJECT)).is_file()
