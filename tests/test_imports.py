import subprocess
import sys

import pytest

HEAVY = {"numpy", "pandas", "sklearn", "matplotlib", "torch", "ray", "flwr"}


def run_python(code, cwd=None):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=cwd)


def test_help_loads_nothing_heavy():
    done = run_python(
        "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
        "from fedspan.cli.main import main; main(['--help'])"
    )
    assert "predict" in done.stdout
    assert HEAVY.isdisjoint(done.stderr.split())


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["train", "experiment.toml"], "torch"),
        (["reproduce", "fedrep-tables", "--quick"], "torch"),
        (["fit", "data.csv", "--target", "y", "--out", "run", "--engine", "ray"], "ray"),
        (["fit", "data.csv", "--target", "y", "--out", "run", "--engine", "flower"], "flower"),
    ],
)
def test_a_missing_extra_says_what_to_install(tmp_path, arguments, extra):
    (tmp_path / "data.csv").write_text("x,y\n1,2\n2,5\n3,7\n")
    (tmp_path / "experiment.toml").touch()
    done = run_python(
        "import sys; import sklearn.linear_model, scipy.stats; "
        "sys.modules.update(torch=None, ray=None, flwr=None); "
        f"from fedspan.cli.main import main; main({arguments})",
        tmp_path,
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert f"[{extra}]" in done.stderr
