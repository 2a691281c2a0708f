"""Keeps a whole copy of the model on every rank, and averages gradients with torch's DistributedDataParallel."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from surefit.distributed.engine import Parameters
from surefit.distributed.engines.base import CallWrapper
from surefit.distributed.engines.single import SingleDeviceLearner


class DDPLearner(SingleDeviceLearner):
    _wrapped: DistributedDataParallel

    def _wrap(self, wrapper: CallWrapper, parameters: Parameters) -> None:
        super()._wrap(wrapper, parameters)
        # torch 2.13 prefers a new name, which 2.11 lacks.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
        self._wrapped = DistributedDataParallel(
            wrapper,
            init_sync=False,  # every rank loaded the same files, and the run has checked that
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=True,  # A layer may be dropped, and an expert may get no token.
        )

    @contextmanager
    def _micro_batch(self, last: bool) -> Iterator[None]:
        with nullcontext() if last else self._wrapped.no_sync():
            yield

    def _clear_gradients(self) -> None:
        self._optimizer.zero_grad(set_to_none=False)  # they lie in DDP's buckets; new ones would be a second copy

    def replicated_weights(self) -> tuple[Mapping[str, Tensor], int]:
        return self._held, 0
