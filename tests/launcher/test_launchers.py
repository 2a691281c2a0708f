"""The same run under other launchers, and on two machines."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from surefit.commands.report.records import records_of

from pooled import free_port
from running import COMMAND, LAYOUTS, assert_like_run, covering, summary, train
from watching import steps_in

BIN = Path(sys.executable).parent


def launcher(name):
    port = free_port()
    return {
        "torchrun": [BIN / "torchrun", "--nproc-per-node=2", f"--master-port={port}", "-m", "surefit"],
        "accelerate": [
            *(BIN / "accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"),
            *("--mixed_precision=bf16", "-m", "surefit"),
        ],
        "deepspeed": [BIN / "deepspeed", "--num_gpus=2", f"--master_port={port}", "--module", "surefit"],
    }[name]


def as_srun_would(start, *overrides, port=None, **options):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": str(port or free_port())}
    return [start(*overrides, env=step | {"SLURM_PROCID": n, "SLURM_LOCALID": n}, **options) for n in "01"]


@pytest.mark.parametrize(
    ("name", "layout"),
    covering(
        [("deepspeed", "zero2"), ("accelerate", "fsdp"), ("torchrun", "ddp")], lambda name, _: name == "deepspeed"
    ),
)
@pytest.mark.drill("C1")
@pytest.mark.slow
def test_the_launcher_alone_decides_the_world(config, start, tmp_path, name, layout):
    run = start(LAYOUTS[layout], "parallel.processes=1", launcher=launcher(name))
    assert run.status() == 0, run.stderr
    assert run.stderr.count("ranks: 2 under") == run.stderr.count("step 3/3") == 1
    assert "the launcher decides" in run.stderr
    assert name != "accelerate" or "accelerate only starts the ranks" in run.stderr
    assert run.stdout.count(f"{config['output']}/model\n") == 1
    assert_like_run(config["output"], train(config, f"output={tmp_path / 'alone'}").output)
    left = {path.name for path in Path(config["output"]).iterdir()}
    left -= {".lock", ".first-ranks", ".surefit-files.jsonl", ".trained-examples"}
    assert left == {"checkpoints", "config.yaml", "events.jsonl", "metrics.jsonl", "model", "summary.json"}
    (record,) = records_of([Path(config["output"])])
    assert [own["backward"] > 0 < own["waiting"] for own in record.seconds] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whom", "number"),
    [(whom, number) for whom in ("rank", "launched") for number in (signal.SIGKILL, signal.SIGSTOP)],
)
def test_under_torchrun_the_verdict_is_in_the_summary(endless, start, whom, number):
    run = start(launcher=launcher("torchrun"))
    run.until_step(endless["output"], 5)
    (run.rank(0) if whom == "rank" else run.rank(0).parent()).send_signal(number)
    assert run.status(30) != 0
    found = summary(endless["output"])
    assert (found["status"], found["diagnosis"]["rank"]) == ("stopped", 0), run.stderr
    assert run.stderr.count("error[") == 1


@pytest.mark.slow
def test_under_srun_a_lost_rank_is_restarted_with_the_rest(config, start, tmp_path):
    config["train"] |= {"steps": 6, "save_every": 2}
    tasks = as_srun_would(start, "watchdog.restarts=1", faults=[(0, "backward", 3, "killed")])
    assert [task.status() for task in tasks] == [0, 0], tasks[0].stderr
    assert "rank 0 was killed by SIGKILL, in backward of step 4" in tasks[0].stderr
    assert_like_run(config["output"], train(config, f"output={tmp_path / 'alone'}").output)


@pytest.mark.slow
@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.drill("E3")
def test_a_rendezvous_that_cannot_happen_names_its_address(config, start, taken):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1] if taken else free_port()
        world = {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        assert start("watchdog.stall_seconds=4", env=world).status() == 2
    found = summary(config["output"])["diagnosis"]
    assert found["code"] == "no-rendezvous"
    assert f"127.0.0.1:{port}" in found["message"]
    assert "in use" in found["saw"] if taken else "ranks 1, 2 of 3 did not come" in found["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("difference", "code", "evidence"),
    [("optimizer.lr=0.5", "ranks-disagree", "optimizer.lr is 0.01"), ("output={}/own", "bad-launch", "does not see")],
)
def test_machines_that_differ_are_refused(config, start, tmp_path, difference, code, evidence):
    shared = "parallel.machines=2", f"parallel.rendezvous=127.0.0.1:{free_port()}"
    first = start(*shared, "parallel.machine_rank=0")
    second = start(*shared, "parallel.machine_rank=1", difference.format(tmp_path))
    for machine in (first, second):
        assert machine.status() == 2
        assert f"error[{code}]" in machine.stderr
        assert evidence in machine.stderr


@pytest.mark.slow
def test_a_machine_that_never_comes_is_named(config, start):
    settings = f"parallel={{machines: 3, machine_rank: 0, rendezvous: '127.0.0.1:{free_port()}'}}"
    run = start(settings, "watchdog.stall_seconds=3")
    assert run.status(60) == 2
    assert "machine 1, 2" in summary(config["output"])["diagnosis"]["saw"]


class Network:
    """Two network namespaces joined by one link, inside a user namespace so that it needs no privileges."""

    def __init__(self):
        self._holders = []
        self._hold(["unshare", "--user", "--map-root-user", "--net"])
        self._hold([*self.inside(0), "unshare", "--net"])
        self.run(0, f"ip link add wire type veth peer name wire netns {self._holders[1].pid}")
        for machine in (0, 1):
            for change in (f"address add 10.9.0.{machine + 1}/24 dev wire", "link set wire up", "link set lo up"):
                self.run(machine, f"ip {change}")

    def _hold(self, command):
        holder = subprocess.Popen([*command, "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE)
        self._holders.append(holder)
        if not holder.stdout.readline():
            self.close()
            pytest.skip("this machine allows no network namespaces")

    def inside(self, machine):
        return ["nsenter", f"--target={self._holders[machine].pid}", "--user", "--net", "--preserve-credentials"]

    def run(self, machine, command):
        path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        subprocess.run([*self.inside(machine), *command.split()], check=True, timeout=30, env=os.environ | path)

    def close(self):
        for holder in self._holders:
            holder.kill()
            holder.communicate(timeout=30)


@pytest.fixture
def network():
    if not (shutil.which("nsenter") and shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")):
        pytest.skip("needs iproute2 and util-linux")
    made = Network()
    yield made
    made.close()


@pytest.mark.slow
def test_two_machines_train_together_and_a_cut_link_gives_a_verdict_on_both(endless, start, network, tmp_path):
    endless["parallel"] = {"engine": "fsdp", "machines": 2, "rendezvous": "10.9.0.1:29500"}
    patient = "watchdog.stall_seconds=10"
    machines = [start(f"parallel.machine_rank={n}", patient, launcher=[*network.inside(n), *COMMAND]) for n in (0, 1)]
    machines[0].until_step(endless["output"], 10)
    network.run(1, "ip link set wire down")
    for machine in machines:
        assert machine.status(30) == 3, machine.stderr
        assert "ranks: 2 under FSDP2" in machine.stderr
        assert "error[link-lost]" in machine.stderr
    assert summary(endless["output"])["diagnosis"]["code"] == "link-lost"
    alone = "parallel=null", "watchdog.stall_seconds=auto", f"train.steps={summary(endless['output'])['step'] + 1}"
    train(endless, *alone)
    assert_like_run(endless["output"], train(endless, *alone, f"output={tmp_path / 'alone'}").output)


@pytest.mark.slow
def test_a_second_launch_on_the_same_output_and_port_leaves_the_first_alone(endless, start):
    port = free_port()
    first = as_srun_would(start, port=port)
    first[0].until_step(endless["output"], 5)
    leader, stray = as_srun_would(start, port=port)
    assert [leader.status(), stray.status(20)] == [2, 2]
    assert "output-in-use" in leader.stderr
    first[0].until_step(endless["output"], (steps_in(endless["output"])[-1] // 5 + 20) * 5)
    assert not Path(endless["output"], "summary.json").exists()


@pytest.mark.slow
def test_a_script_under_torchrun_trains_twice(config, start, tmp_path):
    script = "import surefit, sys, yaml\nconfig = yaml.safe_load(open(sys.argv[2]))\n"
    script += "for n in '12':\n    assert surefit.train(config | {'output': config['output'] + n}).step == 3"
    (tmp_path / "twice.py").write_text(script)
    run = start(launcher=[*launcher("torchrun")[:-2], tmp_path / "twice.py"])
    assert run.status() == 0, run.stderr
    assert_like_run(config["output"] + "1", config["output"] + "2")
