import pytest

from surefit.config import ParallelConfig
from surefit.distributed.placement import Placement, placement_from_env

from running import refusal

STEP = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=10 SLURM_STEP_ID=2"


def placed(monkeypatch, variables, **parallel):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    return placement_from_env(ParallelConfig(**parallel))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("WORLD_SIZE=1", None),
        ("RANK=0 WORLD_SIZE=1", Placement(port=29500)),
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=a MASTER_PORT=7", Placement(3, 4, 1, "a", 7)),
        (f"{STEP} SLURM_STEP_NODELIST=gpu[03-05,09],cpu1", Placement(5, 8, 1, "gpu03", 20082)),
        (f"{STEP} SLURM_STEP_NODELIST=r[1-2]n[07,09]", Placement(5, 8, 1, "r1n07", 20082)),
        (f"{STEP} MASTER_ADDR=a MASTER_PORT=7", Placement(5, 8, 1, "a", 7)),
        (f"{STEP} RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=a MASTER_PORT=7", Placement(0, 2, 0, "a", 7)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1", None),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 MASTER_ADDR=a", Placement(1, 2, 1, "a", 29500)),
    ],
)
def test_each_launchers_variables(monkeypatch, variables, expected):
    assert placed(monkeypatch, variables) == expected


def test_the_config_gives_an_address_where_the_launcher_has_none(monkeypatch):
    assert placed(monkeypatch, STEP, rendezvous="[fd00::1]:9") == Placement(5, 8, 1, "fd00::1", 9)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("WORLD_SIZE=2 MASTER_ADDR=a", "RANK is not set"),
        ("RANK=0 WORLD_SIZE=two", "'two', not a number"),
        ("RANK=2 WORLD_SIZE=2", "only 2"),
        ("RANK=0 WORLD_SIZE=2", "where its ranks meet"),
    ],
)
def test_half_a_launch_is_refused(monkeypatch, variables, cause):
    assert cause in refusal("bad-launch", placed, monkeypatch, variables)
