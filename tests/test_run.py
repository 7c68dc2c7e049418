"""./run, with fake interpreters on an otherwise minimal PATH."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()
FAKE_PYTHON = """#!/bin/sh
if [ "$1" = --version ]; then echo "Python {version}.1"; exit; fi
echo "$2" >> "$LOG"
echo "installer output"
if [ "$2" = venv ]; then rm -rf "$4"; mkdir -p "$4/{bin_name}"; cp "$0" "$4/{bin_name}/python"; fi
"""


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def write_python(path, version=VERSION, bin_name="bin"):
    return write_script(path, FAKE_PYTHON.format(version=version, bin_name=bin_name))


@pytest.fixture
def clone(tmp_path):
    """A clone on a machine whose `python3` has another version."""
    write_python(tmp_path / "bin/python3", "3.99")
    for name in ("bash", "sh", "env", "dirname", "tr", "cat", "cmp", "cp", "mkdir", "rm"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    directory = tmp_path / "my clone"
    directory.mkdir()
    for name in ("run", ".python-version", "pyproject.toml"):
        shutil.copy(ROOT / name, directory)
    return directory


def run_script(clone, **variables):
    environment = {"PATH": str(clone.parent / "bin"), "LOG": str(clone.parent / "log"), **variables}
    command = [clone / "run", "sh", "-c", "command -v python"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def read_log(clone):
    return (clone.parent / "log").read_text().split()


@pytest.mark.parametrize("bin_name", ["bin", "Scripts"])
def test_run_installs_once_and_prints_only_the_command_output(bin_name, clone, tmp_path):
    python = write_python(tmp_path / "custom python", bin_name=bin_name)
    for _ in range(2):
        assert run_script(clone, PYTHON=str(python)).stdout == f"{clone}/.venv/{bin_name}/python\n"
    assert read_log(clone) == ["venv", "pip"]


@pytest.mark.parametrize(
    ("launcher", "script"),
    [
        (f"python{VERSION}", 'exec {python} "$@"'),
        ("py", f'[ "$1" = -{VERSION} ] && shift && exec {{python}} "$@"'),
        ("pyenv", f'[ "$PYENV_VERSION $1 $2" = "{VERSION} exec python" ] && shift 2 && exec {{python}} "$@"'),
        ("uv", f'[ "$*" = "python find --system {VERSION}" ] && echo {{python}}'),
    ],
)
def test_run_finds_the_required_version(launcher, script, clone, tmp_path):
    python = write_python(tmp_path / "hidden/python")
    write_script(tmp_path / f"bin/python{VERSION}", "#!/bin/sh\nexit 127\n")  # an inactive pyenv shim
    write_script(tmp_path / "bin" / launcher, f"#!/bin/sh\n{script.format(python=python)}\n")
    assert run_script(clone).returncode == 0
    assert (clone / ".venv/bin/python").read_text() == python.read_text()


@pytest.mark.parametrize(
    ("variables", "message"),
    [({}, f"uv python install {VERSION}"), ({"PYTHON": "python3"}, f"which is not Python {VERSION}")],
)
def test_missing_interpreter_gives_one_line_and_keeps_the_environment(variables, message, clone):
    existing = write_python(clone / ".venv/bin/python", "3.11")
    result = run_script(clone, **variables)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and message in result.stderr
    assert existing.exists()


def test_environment_of_another_version_is_rebuilt(clone, tmp_path):
    python = write_python(tmp_path / f"bin/python{VERSION}")
    write_python(clone / ".venv/bin/python", "3.11")
    shutil.copy(clone / "pyproject.toml", clone / ".venv/installed.toml")
    run_script(clone)
    assert read_log(clone) == ["venv", "pip"]
    assert (clone / ".venv/bin/python").read_text() == python.read_text()


def test_environment_is_rebuilt_after_the_clone_is_renamed(clone, tmp_path):
    write_python(tmp_path / f"bin/python{VERSION}")
    run_script(clone)
    run_script(clone.rename(tmp_path / "renamed"))
    assert read_log(clone) == ["venv", "pip", "venv", "pip"]


def test_changed_dependencies_are_installed_into_the_existing_environment(clone, tmp_path):
    write_python(tmp_path / f"bin/python{VERSION}")
    run_script(clone)
    (clone / "pyproject.toml").write_text("# changed\n")
    run_script(clone)
    assert read_log(clone) == ["venv", "pip", "pip"]
