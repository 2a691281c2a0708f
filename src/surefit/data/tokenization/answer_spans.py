"""Renders a conversation so that every answer is supervised in full, after the context that it has at inference.

If the template's text of the whole conversation achieves that, it is the only example. Otherwise each answer is
rendered after its own prompt, and consecutive answers share an example while each text extends the one before.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from surefit.data.formats.conversations import REASONING_KEYS, Conversation, Message
from surefit.data.row_location import BadRow
from surefit.data.tokenization.chat_template import THINK_MARKS, ChatTemplate
from surefit.data.tokenization.render import REASONING, TEXT, Piece, Rendering, Span
from surefit.data.tokenization.stop_tokens import stops_of
from surefit.data.tokenization.turn_spans import follows_prompt, generation_start, locate, other_supervised_turns

_INLINE_REASONING = re.compile(r"\s*(<think>)?(.*?)</think>\n*(.*)", re.DOTALL)
_EMPTY_REASONING = re.compile(r"^\s*(<think>)?\s*</think>\s*")
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*$")
_LONGEST_TAG = 64


@dataclass(frozen=True)
class RenderedText:
    text: str
    spans: list[Span]  # the supervised characters; the last span is the last answer's
    spelled_out: bool


def render_answers(
    template: ChatTemplate, conversation: Conversation, roles: Collection[str] = (), endings: str = "turn"
) -> list[RenderedText]:
    """Return the texts of a conversation, in which each answer and each turn of these `roles` is supervised once.

    `endings` says which end-of-turn tokens are supervised: those of each supervised turn, the last answer's, or all.
    """
    if template.is_format_1:
        return [_render_unchecked(template, conversation, roles, endings)[0]]
    chosen = template.for_tools if conversation.tools else template
    messages = [_cleaned(chosen, turn) if turn["role"] == "assistant" else turn for turn in conversation.messages]
    template, conversation = template.fitted_to(replace(conversation, messages=messages))
    renderer = _AnswerRenderer(
        template, conversation, other_supervised_turns(conversation, roles, endings), endings == "last"
    )
    return [whole] if (whole := renderer.as_one_text()) else renderer.by_answer()


def render_for_reward_model(
    template: ChatTemplate, conversation: Conversation, roles: Collection[str], endings: str, padding: str
) -> RenderedText:
    """Return the text as a reward model's exported template writes it. It must hold all of the last answer."""
    written, whole = _render_unchecked(template, conversation, roles, endings)
    last = conversation.answers[-1]
    if not template.is_format_1 and (piece := whole.left_out(last) or _outside(whole, last, (0, len(whole.text)))):
        raise whole.left_out_error(piece, conversation.field)
    return replace(written, text=whole.template.ending_before(padding).render(whole.messages, whole.tools))


def render_prompt(template: ChatTemplate, conversation: Conversation) -> RenderedText:
    template, conversation = template.fitted_to(conversation)
    prompt = Rendering(template, conversation.messages, conversation.tools, is_prompt=True)
    if not template.is_format_1 and (piece := prompt.left_out(len(prompt.messages))):
        raise prompt.left_out_error(piece, conversation.field)
    return RenderedText(prompt.text, [], template.is_spelled_out)


def early_stop_error(turn: int, token: str, field: str) -> BadRow:
    message = f"turn {turn} holds {token} before its end, where the model would stop"
    return BadRow(message, field, "take the token out of the answer, split the answer into two turns")


def _render_unchecked(
    template: ChatTemplate, conversation: Conversation, roles: Collection[str], endings: str
) -> tuple[RenderedText, Rendering]:
    template, conversation = template.fitted_to(conversation)
    whole = Rendering(template, conversation.messages, conversation.tools)
    turns = other_supervised_turns(conversation, roles, endings) | dict.fromkeys(conversation.answers, True)
    text, spans = locate(whole, turns, list(turns)[:-1] if endings == "last" else (), conversation.field)
    return RenderedText(text, spans, template.is_spelled_out), whole


def _cleaned(template: ChatTemplate, answer: Message) -> Message:
    """Remove a stop token that the row already ends in, and move a <think> block to where the template wants it."""
    content = answer["content"]
    for token in stops_of(template).tokens:
        if content.rstrip().endswith(token) and content.strip() != token:
            content = content.rstrip().removesuffix(token)
    found = "</think>" in content and REASONING_KEYS[0] not in answer and _INLINE_REASONING.fullmatch(content)
    if found and found[2].strip() and "<think>" not in found[2]:
        # Beside a call, a template may have no place for text, and reasoning can always be put before the call.
        has_place = template.shows_reasoning or template.reasoning_marks or "tool_calls" in answer
        if template.strips_reasoning or (has_place if found[1] else template.opens_reasoning):
            return answer | dict.fromkeys(REASONING_KEYS, found[2].strip("\n")) | {"content": found[3]}
    if found and not found[2].strip() and template.strips_reasoning:
        content = found[3]
    return answer | {"content": content}


def _outside(whole: Rendering, index: int, span: Span, but: str = "") -> Piece | None:
    """Return a piece of that turn which does not lie entirely within the span, if there is one."""
    for piece, place in whole.places.items():
        if piece.turn == index and piece.name != but:
            if not place or not span[0] <= place[0] <= place[1] <= span[1]:
                return piece
            # A template may change spaces and escape characters, neither of which makes the words shorter.
            size = place[1] - place[0]
            if piece.name in (TEXT, REASONING) and size < len(piece.text) and size < len("".join(piece.text.split())):
                return piece
    return None


class _AnswerRenderer:
    def __init__(
        self, template: ChatTemplate, conversation: Conversation, further: dict[int, bool], closes_last_only: bool
    ) -> None:
        self._template, self._stops = template, stops_of(template)
        self._whole = Rendering(template, conversation.messages, conversation.tools)
        self._answers, self._field = conversation.answers, conversation.field
        self._further = further
        self._open_ended = {*further, *self._answers[:-1]} if closes_last_only else set()

    def as_one_text(self) -> RenderedText | None:
        """Return the template's text of the whole conversation, or None if that loses anything."""
        whole, spans = self._whole, []
        text = whole.text
        for index in self._answers:
            start, prompt, _ = self._start(whole, index)
            text, words_end, closer = self._end(whole, index)
            if start < 0 or not closer or _outside(whole, index, (start, closer[0])) or whole.left_out(index):
                return None
            stops_early = self._stops.pattern.search(text, start, words_end)
            if stops_early or _is_misplaced(whole, prompt, index, (start, closer[1])):
                return None
            spans.append((start, closer[0] if index in self._open_ended else closer[1]))
        further = locate(whole, self._further, self._open_ended, self._field)[1]
        return RenderedText(text, further + spans, self._template.is_spelled_out)

    def by_answer(self) -> list[RenderedText]:
        examples: list[RenderedText] = []
        for previous, index in zip([-1, *self._answers], self._answers, strict=False):
            current = self._render_answer(
                index, {at: is_whole for at, is_whole in self._further.items() if previous < at < index}
            )
            if (
                examples
                and current.text.startswith(examples[-1].text)
                and current.spans[0][0] >= len(examples[-1].text)
            ):
                earlier = examples.pop()
                *spans, (start, end) = earlier.spans
                if previous in self._open_ended:  # the last answer of each example keeps its stop token
                    end = max(stop.start() for stop in self._stops.pattern.finditer(earlier.text, start))
                current = replace(current, spans=[*spans, (start, end), *current.spans])
            examples.append(current)
        return examples

    def _render_answer(self, index: int, further: dict[int, bool]) -> RenderedText:
        """Render the answer as if it were the last turn, after the prompt that the model reads at inference."""
        whole = self._whole.through(index)
        start, context, in_context = self._start(whole, index)
        if piece := context.left_out(index):
            raise context.left_out_error(piece, self._field)
        text, words_end, closer = self._end(whole, index)
        assert closer
        if piece := _outside(whole, index, (0, len(text)), but=REASONING):
            raise whole.left_out_error(piece, self._field)
        reasoning = _outside(whole, index, (0, len(text)))  # it is left out, and is put in below
        if start < 0 or _outside(whole, index, (start, closer[0]), but=REASONING if reasoning else ""):
            hint = "name another template in data.chat_template"
            raise BadRow(f"turn {index} cannot be placed in the chat template's text", self._field, hint)
        head, words, rest = context.text[:in_context], text[start:words_end], text[words_end : closer[1]]
        if context.is_prompt and self._stops.pattern.search(context.text, in_context):
            head = context.text  # the prompt closes an earlier turn, which the text leaves open
        if reasoning:
            before, after = self._template.reasoning_marks or THINK_MARKS
            if context.is_prompt and context.text.rstrip().endswith("<think>"):
                head, before = context.text, ""
            words = before + reasoning.text + after + _EMPTY_REASONING.sub("", words)
        if stop := self._stops.pattern.search(words):
            raise early_stop_error(index, stop[0], self._field)
        text, located = head + words + rest, locate(context, further, self._open_ended, self._field)[1]
        spans = [*((first, min(end, len(head))) for first, end in located), (len(head), len(text))]
        return RenderedText(text, spans, self._template.is_spelled_out)

    def _start(self, whole: Rendering, index: int) -> tuple[int, Rendering, int]:
        """Return where the answer starts, the rendering that holds its context, and where that context ends there."""
        if (
            not follows_prompt(whole.messages, index)
            and not {"tool_calls", REASONING_KEYS[0]} & whole.messages[index].keys()
        ):
            start = whole.start_of(index)
            return start, whole, start
        prompt = whole.prompt_for(index)
        start, in_prompt = generation_start(whole, prompt)
        if 0 <= in_prompt < len(prompt.text):
            # The two texts may diverge inside different tags that begin alike, so go back to the tag's start.
            tag = _OPEN_TAG.search(prompt.text, max(0, in_prompt - _LONGEST_TAG), in_prompt)
            start, in_prompt = (at - (len(tag[0]) if tag else 0) for at in (start, in_prompt))
        return start, prompt, in_prompt

    def _end(self, whole: Rendering, index: int) -> tuple[str, int, Span | None]:
        """Return the text, where the answer's last words end, and where its stop token is. A last answer gets one."""
        ends = [place[1] for piece, place in whole.places.items() if piece.turn == index and place]
        text, words_end = whole.text, max(ends) if ends else whole.end_of(index) or 0
        if stop := self._stops.pattern.search(text, words_end):
            return text, words_end, stop.span()
        if index < len(whole.messages) - 1:
            return text, words_end, None
        closing = self._stops.after_call if "tool_calls" in whole.messages[index] else self._stops.after_text
        text = text.rstrip() + closing
        return text, words_end, (len(text) - len(closing.lstrip()), len(text))


def _is_misplaced(whole: Rendering, prompt: Rendering, index: int, span: Span) -> bool:
    """Return whether the answer's span holds another turn, or comes before something that its prompt would show."""
    shown = {} if whole.text.startswith(prompt.text) else prompt.places
    for piece, place in whole.places.items():
        if piece.turn < index and (place[1] > span[0] if place else shown.get(piece)):
            return True
        if piece.turn > index and place and span[0] < place[1] <= span[1]:
            return True
    return False
