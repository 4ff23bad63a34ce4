"""compatfix run. tests/stack runs it under torchrun and accelerate launch."""

import os
import signal
import subprocess
import sys

import pytest

RUN = [sys.executable, "-m", "compatfix", "run"]
APPLIED = "print('compatfix.core.activation' in __import__('sys').modules)"


def run(*words, folder, **environment):
    return subprocess.run([*RUN, *words], cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True)


@pytest.mark.parametrize("form", [["job.py"], ["-m", "job"], ["--", sys.executable, "job.py"]])
def test_arguments_and_status_pass_through(tmp_path, form):
    (tmp_path / "job.py").write_text(f"import sys\n{APPLIED}\nprint(sys.argv[1:], __name__)\nsys.exit(7)")
    done = run(*form, "--help", "--", "a b", folder=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (7, "True\n['--help', '--', 'a b'] __main__\n", "")


def test_a_spawned_worker_is_reached(tmp_path):
    (tmp_path / "job.py").write_text(
        f"import multiprocessing\ndef work():\n    {APPLIED}\n"
        "if __name__ == '__main__':\n    multiprocessing.get_context('spawn').Process(target=work).start()"
    )
    assert run("job.py", folder=tmp_path).stdout == "True\n"


def test_an_existing_sitecustomize_still_runs_once_even_when_nested(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("mine = 1")
    script = f"import sitecustomize; print(sitecustomize.mine); {APPLIED}"
    assert run(*RUN, "-c", script, folder=tmp_path, PYTHONPATH=str(tmp_path / "site")).stdout == "1\nTrue\n"


def test_a_signal_reaches_the_command(tmp_path):
    with subprocess.Popen(
        [*RUN, "-c", "import time; print(flush=True); time.sleep(60)"], stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        job.terminate()
        assert job.wait(10) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "environment", "message"),
    [
        ([], {}, "nothing to run"),
        (["missing.py"], {}, "no such script"),
        (["-c", "1"], {"COMPATFIX_EXCLUDE": "x"}, "unknown fix id"),
    ],
)
def test_bad_usage(tmp_path, words, environment, message):
    done = run(*words, folder=tmp_path, **environment)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_a_check_that_meets_no_trainer_fails():
    done = subprocess.run([sys.executable, "-m", "compatfix", "run", "--check", "-c", "pass"], capture_output=True)
    assert done.returncode == 2 and b"nothing was checked" in done.stderr
