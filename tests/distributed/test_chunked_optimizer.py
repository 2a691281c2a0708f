"""bitsandbytes' optimizers, stepped and saved a piece at a time."""

import bitsandbytes
import pytest
import torch
from torch._subclasses import FakeTensorMode

from surefit.config import OptimizerConfig
from surefit.distributed.optim import chunked
from surefit.distributed.optim.bitsandbytes_state import MOMENTS, moments_of, set_moments
from surefit.distributed.optim.build import build_optimizer

from counting import BitsAndBytesCalls

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers are not supported")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def optimizer_of(weight, **settings):
    config = OptimizerConfig(**{"name": "adamw_8bit", "lr": 0.01, "weight_decay": 0.1} | settings)
    return build_optimizer({"w": weight}, {"w": (1, weight.numel())}, config)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("AdamW8bit", {}), ("PagedAdamW8bit", {"paged": True}), ("PagedAdamW32bit", {"name": "adamw", "paged": True})],
)
def test_pieces_give_what_the_whole_tensor_gives(kind, settings, device, monkeypatch):
    monkeypatch.setattr(chunked, "PIECE_ELEMENTS", 160 * chunked.BLOCK)
    torch.manual_seed(0)
    start = torch.randn(301, 333, device=device)  # large enough to be paged
    weight, whole = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.clone())
    ours, theirs = optimizer_of(weight, **settings), getattr(bitsandbytes.optim, kind)([whole], 0.01, weight_decay=0.1)
    for _ in range(3):
        weight.grad = torch.randn_like(start)
        whole.grad = weight.grad.clone()
        ours.step()
        theirs.step()
    torch.testing.assert_close(weight, whole)
    assert ours.state[weight]["step"] == 3
    saved = moments_of(ours.state[weight])
    torch.testing.assert_close(saved, moments_of(theirs.state[whole]))
    memory = ours.state[weight]["state1"]
    set_moments(ours, weight, {"step": 3} | {key: moment.to(device) for key, moment in saved.items()})
    torch.testing.assert_close(moments_of(ours.state[weight]), saved, rtol=0.02, atol=1e-4)
    assert (ours.state[weight]["state1"] is memory) == ("paged" in settings)


def test_a_partition_past_the_range_of_int32_reaches_the_kernels_in_pieces():
    elements = 2**31 + 1000
    weight = torch.nn.Parameter(torch.empty(elements, device="meta"))
    weight.grad, optimizer = torch.empty_like(weight), optimizer_of(weight)
    with BitsAndBytesCalls() as stepping:
        optimizer.step()
    with BitsAndBytesCalls() as loading:
        set_moments(optimizer, weight, {"step": 1} | dict.fromkeys(MOMENTS, weight.grad))
    assert (sum(stepping.sizes), sum(loading.sizes)) == (elements, 2 * elements)
    assert max(stepping.sizes + loading.sizes) < 2**31


def test_paged_codes_are_brought_to_their_scales_to_be_saved():
    with FakeTensorMode(), BitsAndBytesCalls() as calls:
        entries = {}
        for number in (1, 2):
            entries[f"state{number}"] = torch.empty(40, 256, dtype=torch.uint8)
            entries[f"absmax{number}"] = torch.empty(40, device="meta")
            entries[f"qmap{number}"] = torch.empty(256, device="meta")
        moments = moments_of(entries)
    assert [{tensor.device.type for tensor in tensors} for tensors in calls.tensors] == [{"meta"}] * 2
    assert [(moment.device.type, len(moment)) for moment in moments.values()] == [("cpu", 40 * 256)] * 2
