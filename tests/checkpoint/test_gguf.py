"""llama.cpp, given our GGUF file, has the tokens, the template and the probabilities that transformers has."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from surefit.checkpoint.gguf_file import PRE_TOKENIZERS

import tiny
from running import invoked

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on PATH")
TEXT = "We'LL pay 12345 for 67 Größe (mocha),\n\n  two.large"
SCALED = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@contextmanager
def served(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        return json.load(build_opener(ProxyHandler({})).open(request, timeout=60))

    options = ["--port", str(port), "-t", "1", "-c", "256", "-np", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    with path.with_suffix(".log").open("w") as log:
        server = subprocess.Popen(["llama-server", "-m", path, *options], stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while True:
            assert server.poll() is None and time.monotonic() < deadline, path.with_suffix(".log").read_text()[-3000:]
            with suppress(OSError):
                ask("tokenize", content="")
                break
            time.sleep(0.1)
        yield ask
    finally:
        server.kill()
        server.wait(30)


def tokenizer_that_splits(name):
    """Its merges reach over every boundary, so that another way to split gives other tokens."""
    (steps,) = (steps for steps, known in PRE_TOKENIZERS.items() if known == name)
    backend, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    backend.pre_tokenizer = whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    pieces = [TEXT[start : start + 4] for start in range(len(TEXT))]
    options = {"special_tokens": ["<pad>", "<s>", "</s>"], "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=tiny.VOCABULARY - 10, **options))
    known = {"Digits": pre_tokenizers.Digits(True), "ByteLevel": pre_tokenizers.ByteLevel(add_prefix_space=False)}
    splits = [known[step] if step in known else pre_tokenizers.Split(Regex(step), "isolated") for step in steps]
    backend.pre_tokenizer = pre_tokenizers.Sequence(splits + [whole] * (steps[-1] not in known))
    backend.model.ignore_merges = name == "llama-bpe"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "splitter", "changes"),
    [
        ("llama", "smollm", {"tie_word_embeddings": True}),
        ("llama", "llama-bpe", {"rope_parameters": SCALED | {"original_max_position_embeddings": 32}}),
        ("qwen2", "qwen2", {}),
        ("qwen3", "gpt-2", {"head_dim": 16}),
    ],
)
def test_tokens_and_probabilities(tmp_path, kind, splitter, changes):
    folder = tiny.save(kind, tmp_path / "model", **changes)
    tokenizer_that_splits(splitter).save_pretrained(folder)
    assert invoked("export", folder, tmp_path / "a.gguf", "--precision=fp32").returncode == 0
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    expected = tiny.load(folder)(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(10)
    with served(tmp_path / "a.gguf") as ask:
        assert ask("tokenize", content=TEXT, add_special=True)["tokens"] == ids
        grammar = 'root ::= "a"'  # it reports nothing for a token that is half of a character
        (found,) = ask("completion", prompt=ids, n_predict=1, n_probs=10, grammar=grammar)["completion_probabilities"]
    assert [each["id"] for each in found["top_logprobs"]] == expected.indices.tolist()
    assert [each["logprob"] for each in found["top_logprobs"]] == pytest.approx(expected.values.tolist(), abs=1e-3)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("flags", [[], ["--precision=bf16"]])
def test_a_run_answers_in_its_template_and_stops(taught, tmp_path, flags):
    assert invoked("export", taught, tmp_path / "a.gguf", *flags).returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["a.gguf"]
    with served(tmp_path / "a.gguf") as ask:
        for question, answer in list(tiny.ANSWERS.items())[:3]:
            reply = ask("v1/chat/completions", messages=[{"role": "user", "content": question}], temperature=0)
            assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (answer, "stop")


def test_another_model_is_sent_to_llama_cpps_own_converter(model, tmp_path):
    result = invoked("export", model("gemma"), tmp_path / "a.gguf")
    assert (result.returncode, "convert_hf_to_gguf.py" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_named_templates_are_kept(tmp_path):
    named = {"default": "{{ messages[-1].content }}</s>", "tool_use": "{{ tools }}{{ messages[-1].content }}</s>"}
    base, path = tiny.save("llama", tmp_path / "base"), tmp_path / "named.gguf"
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = named
    tokenizer.save_pretrained(base)
    assert invoked("export", base, path).returncode == 0
    fields = gguf.GGUFReader(path).fields
    assert [fields[f"tokenizer.chat_template{name}"].contents() for name in ("", ".tool_use")] == list(named.values())
