"""Closed streams, and Ctrl-C before a command has got going."""

import signal

import pytest

from running import COMMAND, command, metrics, summary

CHATTY = """
import subprocess, sys
def reward(completions):
    print("to standard output", flush=True)
    print("to standard error", file=sys.stderr)
    subprocess.run(["sh", "-c", "echo from a child; echo from a child >&2"], check=True, timeout=60)
    return [len(text) for text in completions]
"""


def redirected(how):
    return ["bash", "-o", "pipefail", "-c", f'"$@" {how}', "bash", *COMMAND]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["<&- >&- 2>&-", "2>&1 | head -1"])
def test_a_run_trains_with_nobody_listening(config, on_prompts, start, tmp_path, how):
    (tmp_path / "chatty.py").write_text(CHATTY)
    config |= on_prompts
    config["objective"]["rewards"] = [{"function": f"{tmp_path}/chatty.py:reward"}]
    assert start(launcher=redirected(how)).status() == 0, summary(config["output"])
    assert summary(config["output"])["status"] == "done"
    assert len(metrics(config["output"], "loss")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("how", [">&-", "2>&-", "| true", "2>&1 | true"])
@pytest.mark.parametrize(("arguments", "status"), [(["explain", "--page"], 0), (["explain", "no-such-code"], 2)])
def test_the_exit_status_is_that_of_the_command(how, arguments, status):
    done = command(*arguments, launcher=redirected(how))
    assert done.returncode == status
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr
    assert status == 0 or done.stdout == ""


def test_a_result_that_cannot_be_written_is_no_success():
    assert command("explain", "--page", launcher=redirected(">/dev/full")).returncode != 0


INTERRUPTING = """
import os, runpy, signal, sys

class Finder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            try:
                os.kill(os.getpid(), signal.SIGINT)
                len(os.listdir())
            except KeyboardInterrupt:
                raise ImportError("as an extension module reports it") from None

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
runpy.run_module("surefit", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("module", ["typer", "pydantic_core", "psutil"])
def test_ctrl_c_inside_an_import(start, module):
    run = start(launcher=[COMMAND[0], "-c", INTERRUPTING.format(module=module)])
    assert run.status() == 128 + signal.SIGINT, run.stderr
    assert "Traceback" not in run.stderr and "error[" not in run.stderr
