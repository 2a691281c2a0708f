import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import tiny
from running import invoked


def test_a_chat_remembers_until_it_is_reset(taught):
    result = invoked("chat", taught, "--max-new-tokens=24", typed="Greet.\n\nAnd?\n/reset\nGröße?\n/exit\nGreet.\n")
    tokenizer, network = (kind.from_pretrained(taught / "model") for kind in (AutoTokenizer, AutoPeftModelForCausalLM))
    turns = [("user", "Greet."), ("assistant", tiny.ANSWERS["Greet."]), ("user", "And?")]
    turns = [{"role": role, "content": text} for role, text in turns]
    ids = torch.tensor([tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]])
    second = tokenizer.decode(network.generate(ids, max_new_tokens=24)[0, ids.shape[1] :], skip_special_tokens=True)
    assert result.stdout == f"{tiny.ANSWERS['Greet.']}\n{second.strip()}\ngroß\n"


def test_a_full_context_forgets_the_oldest_turns_and_says_so(taught):
    result = invoked("chat", taught, "--max-new-tokens=240", typed="Greet.\nGröße?\n")
    assert (result.stdout.splitlines()[-1], "2 oldest turns are forgotten" in result.stderr) == ("groß", True)
