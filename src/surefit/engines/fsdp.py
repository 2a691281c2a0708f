"""Weights, gradients and optimizer state sharded by torch's FSDP2, a block at a time."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from surefit.engines.adafactor import ShardedAdafactor
from surefit.engines.holdings import Holding, Span
from surefit.engines.interface import Parameters
from surefit.engines.learner import Shell
from surefit.engines.optimizers import build_optimizer, parameter_groups
from surefit.engines.single import Single
from surefit.events.pulse import pulse
from surefit.models.blocks import blocks_of
from surefit.models.nibbles import make_shardable
from surefit.ranks.world import equal_part


class Fsdp(Single):
    in_lockstep = True

    def _wrap(self, shell: Shell, parameters: Parameters) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        size, kind = self._world.size, self._site.hardware.device.type
        self._across = across = self._site.parallel.shard_across or size
        sides = {"copies": size // across, "shards": across} if across < size else {"shards": size}
        mesh = init_device_mesh(kind, tuple(sides.values()), mesh_dim_names=tuple(sides))
        policies = self._policies(shell)
        for unit in [*blocks_of(shell), shell]:
            self._site.scatter.release(unit.parameters())
            make_shardable(unit)
            fully_shard(unit, mesh=mesh, **policies)
            pulse.tick()
        self._wrapped = shell
        self._sharded = cast(dict[str, Any], parameters())
        # The optimizer gets plain views of the shards: bitsandbytes knows no DTensor, and AdamW is faster without.
        self._held = {name: shard.detach().to_local() for name, shard in self._sharded.items()}
        if self._config.name == "adafactor":
            places = {held: (self._shapes[name], self._first_row(name)) for name, held in self._held.items()}
            groups = parameter_groups(self._held, self._shapes, self._config)
            self._optimizer = ShardedAdafactor(groups, places, mesh.get_group("shards"))
        else:
            self._optimizer = build_optimizer(self._held, self._shapes, self._config)

    def _policies(self, shell: Shell) -> dict[str, Any]:
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

        hardware = self._site.hardware
        # Beside an adapter, the frozen weights are in the low precision already, and the adapter stays in fp32.
        low = hardware.dtype if all(weight.dtype == torch.float32 for weight in shell.parameters()) else None
        mixed = MixedPrecisionPolicy(low, torch.float32, cast_forward_inputs=False)
        if self._site.parallel.offload == "none":
            return {"mp_policy": mixed}
        return {"mp_policy": mixed, "offload_policy": CPUOffloadPolicy(pin_memory=hardware.device.type == "cuda")}

    @property
    def _is_first_copy(self) -> bool:
        return self._world.rank < self._across

    def copies(self) -> tuple[Mapping[str, Tensor], int]:
        return self._held if self._across < self._world.size else {}, self._world.rank % self._across

    def _gradient_norm(self) -> Tensor:
        for name, sharded in self._sharded.items():
            self._held[name].grad = None if sharded.grad is None else sharded.grad.to_local()
            sharded.grad = None
        return super()._gradient_norm()

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with super()._inference():
            yield
        # With no backward pass to free them, the outermost weights would stay gathered, and miss a loaded state.
        self._wrapped.reshard()  # type: ignore[operator]

    def _first_row(self, name: str) -> int:
        return equal_part(self._shapes[name][0], self._across, self._world.rank % self._across)[0]

    def holdings(self) -> list[Holding]:
        def span(name: str, held: Tensor) -> Span:
            start = self._first_row(name) * math.prod(self._shapes[name][1:])
            return Span(name, self._shapes[name], start, start + held.numel())

        return [Holding(held, [span(name, held)]) for name, held in self._held.items()]
