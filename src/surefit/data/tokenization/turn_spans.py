"""Locates turns in a rendered conversation by their content and the first token that closes them.

This is used for turns that the model does not write, and for a reward model's text. For answers, see `answer_spans`.
"""

from collections.abc import Collection, Sequence

from surefit.data.formats.conversations import Conversation
from surefit.data.row_location import BadRow
from surefit.data.tokenization.chat_template import common_prefix_length
from surefit.data.tokenization.render import Rendering, Span


def other_supervised_turns(conversation: Conversation, roles: Collection[str], endings: str) -> dict[int, bool]:
    """Map the other supervised turns to True, or to False if only their end-of-turn token is supervised."""
    others = sorted(set(range(len(conversation.messages))) - set(conversation.answers))
    whole = {at for at in others if conversation.messages[at]["role"] in roles and at not in conversation.unsupervised}
    return {at: at in whole for at in others if at in whole or endings == "all"}


def locate(whole: Rendering, turns: dict[int, bool], open_ended: Collection[int], field: str) -> tuple[str, list[Span]]:
    """Return the text and the span of each of these turns. Those in `open_ended` lose their closing token."""
    text, template, messages = whole.text, whole.template, whole.messages
    ends = [whole.end_of(index) for index in range(len(messages))] if turns else []
    if None in ends:
        index, hint = ends.index(None), "remove the turn, name another template in data.chat_template"
        raise BadRow(f"the chat template leaves out turn {index} ({messages[index]['role']})", field, hint)
    spans = []
    for index, is_whole in turns.items():
        body_end = ends[index] or 0
        start = (
            generation_start(whole, whole.prompt_for(index))[0]
            if follows_prompt(messages, index)
            else whole.start_of(index)
        )
        end = _closed(whole, index, text, ends)
        if index == len(messages) - 1 and not whole.is_prompt and not template.added_token.search(text, body_end, end):
            # The template closes an answer with no token of its own, and a model has to learn to stop.
            text = text[:end] + template.tokenizer.eos_token
            end = len(text)
        if not 0 <= start <= body_end <= end:
            raise BadRow(f"turn {index} cannot be placed in the chat template's text", field)
        unclosed = max((found.start() for found in template.added_token.finditer(text, body_end, end)), default=end)
        spans.append((start if is_whole else unclosed, unclosed if index in open_ended else end))
    return text, spans


def follows_prompt(messages: list[dict[str, str]], index: int) -> bool:
    """Return whether the turn is an answer to something. Many templates cannot render a prompt for any other."""
    return index > 0 and messages[index - 1]["role"] != "system" and messages[index]["role"] == "assistant"


def generation_start(whole: Rendering, prompt: Rendering) -> tuple[int, int]:
    """Return where generation starts, in the whole text and in the prompt. That is where the two stop agreeing."""
    if whole.text.startswith(prompt.text):
        return len(prompt.text), len(prompt.text)
    # The template writes earlier turns differently once later ones follow, so align the two at the turn before.
    last = len(prompt.messages) - 1
    in_text, in_prompt = (whole.end_of(last), prompt.end_of(last)) if last >= 0 else (0, 0)
    if in_text is None or in_prompt is None:
        return -1, -1
    alike = common_prefix_length(whole.text[in_text:], prompt.text[in_prompt:])
    return in_text + alike, in_prompt + alike


def _closed(whole: Rendering, index: int, text: str, ends: Sequence[int | None]) -> int:
    """Return where the turn ends, its end-of-turn token included."""
    template, body_end = whole.template, ends[index] or 0
    following = min((end for end in ends[index + 1 :] if end and end > body_end), default=len(text))
    closers = template.end_tokens or [template.tails[0].rstrip()]
    if "tool_calls" in whole.messages[index]:
        alone = whole.through(index)
        rest = alone.text.rstrip()[alone.end_of(index) :]
        shown = common_prefix_length(text[body_end:], rest)
        last = [found for found in template.added_token.findall(rest)[-1:] if rest.endswith(found)]
        closers = [*filter(None, closers), *last] if template.end_tokens else [rest[:shown]]
        if shown == len(rest) and not any(closer in rest for closer in template.end_tokens):
            body_end += shown - (len(last[0]) if last else 0)
    places = [(at, at + len(c)) for c in closers if (at := text.find(c, body_end, following)) >= 0]
    return min(places)[1] if places else body_end
