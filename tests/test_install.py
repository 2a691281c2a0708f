"""What is installed from a wheel or a git URL is whole, and needs no checkout."""

import ast
import os
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from surefit.distributed.engines import specs
from surefit.training import trackers

import tiny
from running import Heard, command, refusal, train

PROJECT = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = ["deepspeed", "tensorboard", "wandb", "mlflow"]


def pip(*arguments):
    result = command(*arguments, "--quiet", "--no-deps", launcher=[sys.executable, "-m", "pip"])
    assert result.returncode == 0, result.stderr


def files_in(package):
    return {file.relative_to(package) for file in package.rglob("*.*") if "__pycache__" not in file.parts}


@pytest.mark.slow
@pytest.mark.skipif(not (tiny.ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_wheel_from_a_git_url_trains_and_reports_outside_the_checkout(config, tmp_path):
    pip("wheel", f"git+{tiny.ROOT.as_uri()}", "--wheel-dir", tmp_path)
    pip("install", *tmp_path.glob("surefit-*.whl"), "--target", site := tmp_path / "site")
    listed = command("ls-tree", "-r", "--name-only", "HEAD:src/surefit", launcher=["git"], cwd=tiny.ROOT).stdout
    assert files_in(site / "surefit") == set(map(Path, listed.split()))
    assert "Apache License" in next(site.glob("surefit-*/licenses/LICENSE")).read_text()
    (tmp_path / "run.yml").write_text(yaml.safe_dump(config))
    for name in [*EXTRAS, "trl", "triton"]:  # as if they were not installed
        (site / "sitecustomize.py").open("a").write(f"import sys; sys.modules[{name!r}] = None\n")
    installed = {"launcher": [site / "bin" / "surefit"], "cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    for arguments in (["train", "run.yml", "adapter={}"], ["report", "run"]):
        result = command(*arguments, **installed)
        assert result.returncode == 0, result.stderr


def test_the_source_imports_only_what_is_required():
    nodes = [node for file in (tiny.ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    foreign = {name.partition(".")[0] for name in modules} - {*sys.stdlib_module_names, "surefit", *EXTRAS}
    foreign -= {"triton"}  # a CUDA build of torch brings its own, and torch's functions stand in without it
    foreign -= {"lm_eval"}  # the extra `lm-eval`, which a command asks for and no config does
    owners = packages_distributions()
    used = {owners[name][0].lower().replace("_", "-") for name in foreign}
    assert used <= {Requirement(line).name for line in PROJECT["dependencies"]}


def test_a_missing_extra_is_named_with_its_command(config, monkeypatch):
    assert set(EXTRAS) < PROJECT["optional-dependencies"].keys()
    for owner in (specs, trackers):
        monkeypatch.setattr(owner, "find_spec", lambda name: None)
    assert "pip install 'surefit[deepspeed]'" in refusal("bad-layout", train, config, "parallel.engine=deepspeed")
    train(config, "track={tensorboard: true, wandb: true, mlflow: true}", heard=(heard := Heard()))
    assert re.findall(r"pip install 'surefit\[(\w+)", heard.notes) == EXTRAS[1:]


def test_help_imports_nothing_heavy():
    result = command("--help", launcher=[sys.executable, "-X", "importtime", "-m", "surefit"])
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert (result.returncode, "typer" in imported) == (0, True)
    assert imported & {"torch", "numpy", "pydantic", "rich", "yaml", "jinja2"} == set()
