"""Every key, value, command, flag, code and Python name in the released manual still exists."""

import re
import shlex
import subprocess

import pytest
import yaml
from typer.main import get_command

import surefit
from surefit.cli.commands import app
from surefit.commands.load_config import read_config
from surefit.core.codes import codes

import tiny
from running import Heard

RELEASE = "4c46fa6"


@pytest.fixture(scope="module")
def released():
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=tiny.ROOT, capture_output=True, text=True, timeout=60)

    names = git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs", "examples").stdout.split()
    if not names:
        pytest.skip("the git history does not hold the release")
    return {name: git("show", f"{RELEASE}:{name}").stdout for name in names if name.endswith((".md", ".yml"))}


def keys_and_values(page):
    found = set()
    for section in page.split("\n## ")[1:]:
        name = re.search(r"`([\w.]+)`|$", section.partition("\n")[0])[1]
        for key, takes in re.findall(r"^\| `(\w+)` \| ([^|]*) \|", section, re.M):
            found |= {(name, key, value) for value in takes.split(", ")}
    return found


def test_every_key_takes_the_values_that_it_took(released):
    was = keys_and_values(released["docs/config.md"])
    assert len(was) > 200
    assert was - keys_and_values((tiny.ROOT / "docs" / "config.md").read_text()) == set()


def test_every_command_and_flag_is_taken(released):
    manual, commands = (
        "\n".join(text for name, text in released.items() if name.endswith(".md")),
        get_command(app).commands,
    )
    blocks = "".join(re.findall(r"```sh\n(.*?)```", manual, re.S)).replace("\\\n", "")
    lines = re.findall(r"^surefit (.*)", blocks, re.M)
    assert len(lines) > 30
    for line in lines:
        verb, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
        commands[verb].make_context(verb, arguments)
    for verb, rest in re.findall(r"`(?:surefit )?(\w+) ([^`]*)`", manual):
        if verb in commands:
            flags = {flag for each in commands[verb].params for flag in each.opts + each.secondary_opts}
            assert set(re.findall(r"(?<!\S)--[\w-]+", rest)) <= flags, f"{verb} {rest}"


def test_every_python_name_and_code_exists(released):
    page = released["docs/python.md"]
    names = {*re.findall(r"`([A-Z][a-z]+)`", page), *re.findall(r"surefit\.(\w+)", page)} - {"Dataset"}
    assert {"train", "Stepped", "Plan"} <= names <= set(dir(surefit))
    assert all(getattr(surefit, name) for name in names)
    assert {"stalled"} <= set(re.findall(r"^#+ `?([a-z\d-]+)`?$", released["docs/diagnoses.md"], re.M)) <= set(codes())


def test_every_example_config_is_read(released, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    configs = [yaml.safe_load(text) for name, text in released.items() if name.endswith(".yml")]
    assert len(configs) > 5 and all(read_config(values, [], Heard(), to_run=False) for values in configs)
