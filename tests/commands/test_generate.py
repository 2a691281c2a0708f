import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import tiny
from running import invoked, train


def test_a_chat_remembers_until_it_is_reset(taught):
    result = invoked(
        "chat", taught, "--max-new-tokens=24", typed="Greet.\n\nAnd?\n/reset\n/help\nGröße?\n/exit\nGreet.\n"
    )
    tokenizer, network = (kind.from_pretrained(taught / "model") for kind in (AutoTokenizer, AutoPeftModelForCausalLM))
    turns = [("user", "Greet."), ("assistant", tiny.ANSWERS["Greet."]), ("user", "And?")]
    turns = [{"role": role, "content": text} for role, text in turns]
    ids = torch.tensor([tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]])
    second = tokenizer.decode(network.generate(ids, max_new_tokens=24)[0, ids.shape[1] :], skip_special_tokens=True)
    assert result.stdout == f"{tiny.ANSWERS['Greet.']}\n{second.strip()}\ngroß\n"


def test_a_mistyped_run_is_not_looked_for_on_the_hub(taught, monkeypatch):
    monkeypatch.chdir(taught.parent.parent)
    result = invoked("generate", f"{taught.parent.name}/rum", "--prompt=Hi")
    assert (result.returncode, f"did you mean {taught.parent.name}/run?" in result.stderr) == (2, True)


def test_a_full_context_forgets_the_oldest_turns_and_says_so(taught):
    result = invoked("chat", taught, "--max-new-tokens=240", typed="Greet.\nGröße?\n")
    assert (result.stdout.splitlines()[-1], "2 oldest turns are forgotten" in result.stderr) == ("groß", True)


def test_a_system_turn_opens_the_chat_and_an_idle_seed_is_told(config):
    run = train(config, "data.chat_template=chatml", "train.steps=1").output
    tokenizer, network = AutoTokenizer.from_pretrained(run / "model"), tiny.load(run / "model")
    turns = [{"role": "system", "content": "Be a barista."}, {"role": "user", "content": "Hi"}]
    ids = torch.tensor([tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]])
    expected = tokenizer.decode(network.generate(ids, max_new_tokens=8)[0, ids.shape[1] :], skip_special_tokens=True)
    plain, result = (
        invoked("chat", run, "--max-new-tokens=8", *more, typed="Hi\n")
        for more in ([], ["--system", "Be a barista.", "--seed=3"])
    )
    assert plain.stdout != result.stdout == f"{expected.strip()}\n"
    assert ["--seed has no effect" in each.stderr for each in (plain, result)] == [False, True]
