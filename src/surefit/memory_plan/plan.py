"""Makes a run's memory plan, and refuses a run that cannot fit before any weights are loaded."""

from dataclasses import dataclass

from surefit.config import Config, TrainConfig
from surefit.core.diagnoses import Diagnosis, size
from surefit.core.reporter import Reporter
from surefit.memory_plan.auto import fit
from surefit.memory_plan.footprint import Footprint, Machine, Workload, cached_tokens, footprint
from surefit.memory_plan.generation import plan_sampling
from surefit.memory_plan.shapes import ModelShapes

PLANS_ERROR = 0.15


@dataclass(frozen=True)
class MemoryPlan:
    shapes: ModelShapes
    workload: Workload
    machine: Machine  # the least memory that any rank has
    asked: TrainConfig  # `recompute` and `micro_batch_tokens` may still be auto here
    chosen: TrainConfig
    footprint: Footprint
    fits_inference_copy: bool  # whether there is room for the copy of the weights that makes sampling faster
    cache_ratio: float  # how many tokens' keys and values fit in the memory that one token takes in training


def plan_memory(
    shapes: ModelShapes, config: Config, workload: Workload, machine: Machine, slices_logits: bool = True
) -> MemoryPlan:
    """Choose the micro-batch and recomputation for a config whose engine and precisions are resolved."""
    fitted = fit(shapes, config, workload, machine, slices_logits)
    sampling = plan_sampling(
        shapes, fitted, workload, machine, footprint(shapes, fitted, workload, machine, slices_logits)
    )
    ratio = cached_tokens(shapes, fitted, workload) * sampling.cache_share
    return MemoryPlan(
        shapes, workload, machine, config.train, fitted.train, sampling.footprint, sampling.fits_replica, ratio
    )


def check_memory(plan: MemoryPlan, config: Config, reporter: Reporter) -> None:
    """A host that runs out of memory kills the process without a word, so this is judged beforehand."""
    memory, machine = plan.footprint, plan.machine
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
    saw += f"\nthe longest example has {plan.workload.longest:,} tokens"
    hint = f"`surefit plan {config.model.name}` lists the layouts that fit; or lower data.max_length"
    reporter.fail(Diagnosis("will-not-fit", message, saw=saw, help=hint))
