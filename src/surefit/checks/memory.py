"""That the run can fit, judged before any weights are loaded: a host that runs out kills without a word."""

from surefit.config import Config
from surefit.diagnoses import Diagnosis, size
from surefit.events.gate import Gate
from surefit.planning.choosing import fit
from surefit.planning.memory import Load, Machine, footprint
from surefit.planning.shapes import Shapes

PLANS_ERROR = 0.15


def check_memory(shapes: Shapes, config: Config, load: Load, machine: Machine, gate: Gate) -> None:
    memory = footprint(shapes, fit(shapes, config, load, machine), load, machine)
    if memory.strain(machine) <= 1:
        return
    on_host = sum(memory.device.values()) <= machine.device_memory
    parts, there = (memory.host, machine.host_memory) if on_host else (memory.device, machine.device_memory)
    who = "each machine's host" if on_host else f"each rank's {config.train.device} device"
    message = f"the run needs about {size(sum(parts.values()))} on {who}, which has {size(there)}"
    if memory.strain(machine) <= 1 + PLANS_ERROR:
        gate.warn(f"{message}; that is within the plan's error, so it is tried")
        return
    saw = ", ".join(f"{name} {size(count)}" for name, count in parts.items())
    hint = f"`surefit plan {config.model.name}` lists the layouts that fit; or lower data.max_length"
    gate.fail(
        Diagnosis("will-not-fit", message, saw=f"{saw}\nthe longest example has {load.longest:,} tokens", help=hint)
    )
