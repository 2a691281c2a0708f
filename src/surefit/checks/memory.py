"""That the run can fit, judged before any weights are loaded: a host that runs out kills without a word."""

from surefit.config import Config
from surefit.core.diagnoses import Diagnosis, size
from surefit.core.reporter import Reporter
from surefit.memory_plan.auto import fit
from surefit.memory_plan.footprint import Machine, Workload, footprint
from surefit.memory_plan.shapes import ModelShapes

PLANS_ERROR = 0.15


def check_memory(shapes: ModelShapes, config: Config, load: Workload, machine: Machine, reporter: Reporter) -> None:
    memory = footprint(shapes, fit(shapes, config, load, machine), load, machine)
    if memory.utilization(machine) <= 1:
        return
    on_host = sum(memory.device.values()) <= machine.device_memory
    parts, there = (memory.host, machine.host_memory) if on_host else (memory.device, machine.device_memory)
    who = "each machine's host" if on_host else f"each rank's {config.train.device} device"
    message = f"the run needs about {size(sum(parts.values()))} on {who}, which has {size(there)}"
    if memory.utilization(machine) <= 1 + PLANS_ERROR:
        reporter.warn(f"{message}; that is within the plan's error, so it is tried")
        return
    saw = ", ".join(f"{name} {size(count)}" for name, count in parts.items())
    hint = f"`surefit plan {config.model.name}` lists the layouts that fit; or lower data.max_length"
    reporter.fail(
        Diagnosis("will-not-fit", message, saw=f"{saw}\nthe longest example has {load.longest:,} tokens", help=hint)
    )
