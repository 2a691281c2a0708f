"""The tuned way to sample against the plain one: its answers, its kernels and waits, and what switches it off."""

import json
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from surefit.kernels import static_cache
from surefit.kernels.cuda_graphs import CudaGraphs
from surefit.kernels.distribution import Distribution
from surefit.kernels.lora_merge import merged
from surefit.models import generation, kv_cache
from surefit.models.fastpath import inference_copy
from surefit.models.generation import MODELS_OWN_CACHE, CacheOptions, Request
from surefit.models.generation import generate as decode
from surefit.objectives.rl.fast_sampler import CACHE, GRAPHS, MERGING, REPLICA

from counting import FakeGpu
from plain import moved
from running import LAYOUTS, Heard, prepared, trainer_of

LORA, FULL, PROMPT = "adapter={rank: 4}", "adapter=null", "adapter={type: prompt, virtual_tokens: 5}"
STOPPING = Distribution(0.7, tuple(range(2, 30)))
MOST_OPERATIONS = 987  # for a token at 32 layers


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result


class Replayed(CudaGraphs):
    """As a CUDA graph does, it repeats the same operators on the same memory, and runs none of the model's Python."""

    captures = 0

    def _capture(self, function):
        self.captures += 1
        with Recording() as recording:
            result = function()

        def replay():
            for func, args, kwargs, outputs in recording.calls:
                for old, new in zip(tree_leaves(outputs), tree_leaves(func(*args, **kwargs)), strict=True):
                    if old is not new:
                        old.copy_(new)
            return result

        return replay


def started(config, *settings, answers=2, tokens=12):
    """Returns the run, what it has said, and requests for prompts of unequal length."""
    ready, heard = prepared(config, *settings), Heard()
    prompts = list(ready.corpus.in_file_order())[::6]
    requests = [Request(prompt, [(at, n) for n in range(answers)], tokens) for at, prompt in enumerate(prompts)]
    return trainer_of(ready, heard), heard, requests


def plain_answers(run, requests, distribution=STOPPING):
    with torch.no_grad():
        return decode(run.model, requests, distribution, bool)


def assert_same_answers(found, expected):
    found, expected = ([answer for group in each for answer in group] for each in (found, expected))
    assert [answer.tokens for answer in found] == [answer.tokens for answer in expected]
    for one, other in zip(found, expected, strict=True):
        assert one.log_probs == pytest.approx(other.log_probs, abs=1e-4)


def on_fake_gpu(gpu, run, monkeypatch):
    """There a capture does nothing, so that every kernel of a token is seen."""
    monkeypatch.setattr(CudaGraphs, "_capture", lambda _, function: function)
    return gpu.moved(run).objective.rollout_source


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method"),
    [("mistral", LORA), ("gemma2", FULL), ("gpt2", LORA), ("opt", PROMPT), ("mixtral", FULL), ("gemma3", LORA)],
)
def test_the_sampler_of_a_run_gives_the_plain_answers(on_prompts, model, kind, method):
    run, _, requests = started(on_prompts, f"model.name={model(kind)}", method)
    moved(run)
    assert_same_answers(run.objective.rollout_source.sample(requests, STOPPING), plain_answers(run, requests))
    assert run.objective.rollout_source.fast.parts == {REPLICA, CACHE}


@pytest.mark.parametrize(("kind", "method"), [("t5", LORA), ("lfm2", FULL)])
def test_a_model_that_has_no_use_for_a_static_cache_keeps_its_own(on_prompts, model, kind, method):
    run, heard, requests = started(on_prompts, f"model.name={model(kind)}", method)
    moved(run)
    assert_same_answers(run.objective.rollout_source.sample(requests, STOPPING), plain_answers(run, requests))
    assert run.objective.rollout_source.fast.parts == {REPLICA} and f"does without {CACHE}" in heard.notes


def test_replayed_passes_that_are_read_late_give_the_plain_answers(on_prompts, model, monkeypatch):
    run, _, requests = started(on_prompts, f"model.name={model('gemma2')}", answers=8, tokens=30)
    expected, graphs = plain_answers(run, requests), Replayed()
    monkeypatch.setattr(kv_cache, "GRAPH_COLUMNS", 16)
    monkeypatch.setitem(generation.TOKENS_AHEAD, "cpu", 4)
    with torch.no_grad():
        assert_same_answers(decode(run.model, requests, STOPPING, bool, CacheOptions(True, graphs)), expected)
    assert not graphs.failure and 3 <= graphs.captures <= 7


def test_an_answer_that_has_ended_leaves_a_static_cache_too(on_prompts):
    run, _, (request, *_) = started(on_prompts, answers=8, tokens=30)
    seen = []
    run.model.base.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    with torch.no_grad():
        (answers,) = decode(run.model, [request], STOPPING, bool, CacheOptions(True))
    assert sum(seen) == request.prompt.tokens + sum(len(answer.tokens) - 1 for answer in answers)


@pytest.mark.parametrize("caching", [MODELS_OWN_CACHE, CacheOptions(True)], ids=["plain", "static"])
def test_full_training_caches_in_half_precision_and_a_static_cache_is_never_copied(on_prompts, caching):
    run, _, (request, *_) = started(on_prompts, FULL, "train.precision=bf16")
    with torch.no_grad(), generation._decoder(run.model, 60, caching) as batch:
        batch.prefill([request.prompt], [0, 0, 0])
        for _ in range(10):
            with Recording() as recording:
                batch.advance(torch.tensor([5, 6, 7]))
    made = [each for *_, result in recording.calls for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
    caches = [each for each in made if each.dim() == 4 and each.shape[2] >= 10]
    assert {each.dtype for each in caches} == {torch.bfloat16}
    writers = {func.__name__ for func, *_, result in recording.calls if any(result is each for each in caches)}
    assert writers == {"index_copy_.default" if caching.static else "cat.default"}


def test_the_kernels_and_waits_of_a_token_with_lora(on_prompts, model, monkeypatch):
    def counted(layers, *lengths):
        name = model(num_hidden_layers=layers)
        run, _, requests = started(on_prompts, f"model.name={name}", LORA, "train.precision=bf16")
        with FakeGpu() as gpu:
            sampler = on_fake_gpu(gpu, run, monkeypatch)
            assert sampler.fast.parts == {REPLICA, MERGING, CACHE, GRAPHS}
            for length in lengths:
                with gpu.counted() as count:
                    sampler.sample([replace(requests[0], max_new_tokens=length)], Distribution(0.7, (2,), length))
                yield count

    (two, three, many), deeper = counted(1, 2, 3, 32), list(counted(2, 2, 3))
    shallow, deep = three.total - two.total, deeper[1].total - deeper[0].total
    assert 32 * 7 < shallow + 31 * (deep - shallow) <= MOST_OPERATIONS
    assert [len(count.waits) for count in (two, three, many)] == [1, 1, 2], many.waits
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_merging_gives_the_plain_answers_and_leaves_every_weight_as_it_was(on_prompts, model, monkeypatch, kind):
    run, _, requests = started(on_prompts, f"model.name={model(kind)}", LORA, tokens=4)
    moved(run)
    expected, before = (
        plain_answers(run, requests),
        {name: each.clone() for name, each in run.model.state_dict().items()},
    )
    with FakeGpu() as gpu:
        sampler = on_fake_gpu(gpu, run, monkeypatch)
        assert_same_answers(sampler.sample(requests, STOPPING), expected)
    assert MERGING in sampler.fast.parts and not list(sampler.fast._replica.model.parameters())
    torch.testing.assert_close(run.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_far_below_a_step_of_the_weights_survives_merging(dtype):
    torch.manual_seed(0)
    weight = (0.9 * torch.rand(512, 768) + 1).to(dtype)  # below 2, where a step is twice as large
    left, right = torch.randn(512, 2), torch.randn(2, 768)
    weight[::2] *= -1
    scale = torch.finfo(dtype).eps / 100
    update, found = scale * left @ right, merged(weight, left, right, scale).float() - weight.float()
    assert torch.equal((weight + update).to(dtype), weight)  # rounding to the nearest loses all of it
    assert (found * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)
    assert found.abs().max() <= torch.finfo(dtype).eps
    assert torch.equal(merged(weight, 0 * left, right, 1.0), weight)


def test_quantized_weights_are_not_merged(on_prompts):
    run, _, requests = started(on_prompts, LORA, "model.quantize=nf4")
    assert not inference_copy.mergeable_layers(run.model)
    assert_same_answers(run.objective.rollout_source.sample(requests, STOPPING), plain_answers(run, requests))
    assert run.objective.rollout_source.fast.parts == {REPLICA, CACHE}


def frozen(_, function):
    result = function()
    return lambda: result.clone()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "fault", "left"),
    [
        (MERGING, (inference_copy, "merged", lambda weight, *_: weight.clone()), {REPLICA, CACHE, GRAPHS}),
        (CACHE, (static_cache.StaticCache, "positions", lambda cache: cache._starts[: cache.rows]), {REPLICA, MERGING}),
        (GRAPHS, (CudaGraphs, "_capture", frozen), {REPLICA, MERGING, CACHE}),
        (GRAPHS, (CudaGraphs, "_capture", CudaGraphs._capture), {REPLICA, MERGING, CACHE}),
    ],
    ids=["a lost update", "wrong positions", "a stale graph", "no capture"],
)
def test_a_part_that_differs_or_fails_is_switched_off_alone(on_prompts, model, monkeypatch, part, fault, left):
    if fault[2] is CudaGraphs._capture and torch.cuda.is_available():
        pytest.skip("it needs a capture to fail")
    run, heard, requests = started(on_prompts, f"model.name={model(num_hidden_layers=1)}", LORA, tokens=3)
    expected = plain_answers(run, requests)
    monkeypatch.setattr(CudaGraphs, "_capture", lambda _, function: function)
    monkeypatch.setattr(*fault)
    with FakeGpu() as gpu:
        sampler = gpu.moved(run).objective.rollout_source
        assert_same_answers(sampler.sample(requests, STOPPING), expected)
    (warning,) = heard.warnings
    assert sampler.fast.parts == left and f"does without {part}" in warning and ", so " in warning


@pytest.mark.parametrize("owner", [inference_copy, static_cache], ids=["merging", "decoding"])
def test_memory_that_runs_out_costs_the_merged_copy_and_not_the_run(on_prompts, model, monkeypatch, owner):
    def exhausted(*_):
        monkeypatch.setattr(owner, name, real)
        raise torch.OutOfMemoryError("CUDA out of memory")

    name = "merged" if owner is inference_copy else "_attended"
    run, heard, requests = started(on_prompts, f"model.name={model(num_hidden_layers=1)}", LORA, tokens=3)
    expected, real = plain_answers(run, requests), getattr(owner, name)
    with FakeGpu() as gpu:
        sampler = on_fake_gpu(gpu, run, monkeypatch)
        monkeypatch.setattr(owner, name, exhausted)
        assert_same_answers(sampler.sample(requests, STOPPING), expected)
    assert sampler.fast.parts == {REPLICA, CACHE, GRAPHS} and "out of memory" in heard.warnings[0]


def test_an_error_in_the_middle_of_a_run_leaves_sampling_to_the_plain_way(on_prompts, monkeypatch):
    run, heard, requests = started(on_prompts)
    monkeypatch.setattr(static_cache, "_attended", lambda *_: 1 / 0)
    assert_same_answers(run.objective.rollout_source.sample(requests, STOPPING), plain_answers(run, requests))
    assert not run.objective.rollout_source.fast.parts and "ZeroDivisionError" in heard.warnings[0]


def test_a_copy_that_the_plan_has_no_room_for_is_not_made(on_prompts, model, monkeypatch):
    run, heard, _ = started(on_prompts, f"model.name={model(num_hidden_layers=1)}", LORA)
    run.config = run.config.with_values(memory=replace(run.config.memory, fits_inference_copy=False))
    with FakeGpu() as gpu:
        assert on_fake_gpu(gpu, run, monkeypatch).fast.parts == {REPLICA, CACHE, GRAPHS}
    assert f"{MERGING} (a copy of the weights does not fit" in heard.notes


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "method"), [("fsdp", "model.quantize=nf4"), ("zero3", "train.precision=bf16")])
def test_shards_are_gathered_once_a_step_and_not_for_each_token(on_prompts, ranks, tmp_path, layout, method):
    (tmp_path / "spy.py").write_text(
        "import torch.distributed as dist\n"
        "def reward(completions, log):\n"
        "    if not dist.get_rank():\n"
        "        print(dist.group.WORLD._get_sequence_number_for_group(), file=open(log, 'a'), flush=True)\n"
        "    return [sum(text.encode()) for text in completions]\n"
    )

    def collectives_of_a_step(tokens):
        log, heard = tmp_path / f"{tokens}.log", Heard()
        rewards = [{"function": f"{tmp_path}/spy.py:reward", "options": {"log": str(log)}}]
        lengths = f"objective.max_new_tokens={tokens}", f"objective.min_new_tokens={tokens - 1}"
        brief = "train.steps=2", "checks.rehearsal=false", "data.eval=null", "train.micro_batch_tokens=4096"
        settings = f"objective.rewards={json.dumps(rewards)}", f"output={tmp_path / str(tokens)}", LORA, method
        ranks(2).train(on_prompts, *settings, *lengths, *brief, LAYOUTS[layout], heard=heard)
        assert "sampling does without" not in heard.notes
        first, second = map(int, log.read_text().split())
        return second - first

    assert 0 < collectives_of_a_step(3) == collectives_of_a_step(9)


@pytest.mark.gpu
@pytest.mark.parametrize("method", [LORA, FULL])
def test_cuda_graphs_give_the_plain_answers(on_prompts, monkeypatch, method):
    monkeypatch.setattr(kv_cache, "GRAPH_COLUMNS", 16)
    run, heard, requests = started(on_prompts, "train.device=cuda", method, answers=8, tokens=60)
    for weight in run.model.trainable().values():
        weight.data += torch.randn_like(weight) * 0.02
    assert_same_answers(run.objective.rollout_source.sample(requests, STOPPING), plain_answers(run, requests))
    assert GRAPHS in run.objective.rollout_source.fast.parts and "sampling does without" not in heard.notes


@pytest.mark.gpu
def test_a_pass_that_waits_for_the_device_is_not_captured_and_does_no_harm():
    graphs, ones = CudaGraphs(), torch.ones(3, device="cuda")
    assert graphs.replayable(lambda: ones * float(ones.sum()))().tolist() == [3, 3, 3]
    assert "synchroniz" in graphs.failure and torch.rand(3, device="cuda").isfinite().all()


def test_a_model_that_rounds_coarsely_keeps_the_tuned_sampler(on_prompts, model):
    noisy = f"model.name={model(num_hidden_layers=12, initializer_range=0.3)}", "train.precision=bf16", LORA
    run, heard, _ = started(on_prompts, *noisy)
    assert run.objective.rollout_source.fast.parts == {REPLICA, CACHE}, heard.notes
