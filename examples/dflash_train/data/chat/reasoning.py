"""How a target lays out its reasoning and its reply, found by rendering probes with its template.

A template describes stored conversations, and only in part what the target writes: many drop or rewrite the
reasoning of a stored answer. To rebuild what was written, one needs the markers around the reasoning.
"""

import re
from dataclasses import dataclass

from dflash_train.data.chat.template import OTHER_PLACEHOLDER, PLACEHOLDER, QUESTION, Template
from dflash_train.data.records.messages import Message

_TAG = re.compile(r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]|◁/?\w+▷")
_REPLY, _THOUGHT = PLACEHOLDER, OTHER_PLACEHOLDER


@dataclass(frozen=True)
class Layout:
    """An answer with reasoning is `opening`, the reasoning, `bridge` and the reply. Unknown parts are ""."""

    #: What the target writes between the prompt and a reply that has no reasoning.
    header: str = ""
    opening: str = ""
    bridge: str = ""
    #: The part of `bridge` by which the start of the reply is recognised.
    closer: str = ""
    #: Whether the template itself takes the reasoning out of a message's text.
    splits_itself: bool = False

    def opens(self, prompt: str) -> bool:
        """Whether the target starts in the middle of its reasoning."""
        return bool(self.opening) and prompt.rstrip().endswith(self.opening.strip())

    def closes(self, prompt: str) -> bool:
        """Whether the prompt rules reasoning out."""
        return bool(self.closer) and prompt.rstrip().endswith(self.closer)

    def is_raw(self, text: str) -> bool:
        """Whether `text` holds the markers, as the target's output does before a server takes it apart."""
        return bool(self.closer) and (self.closer in text or self._after_opening(text) is not None)

    def behind(self, prompt: str, raw: str) -> str:
        """`raw` with exactly one opening between the prompt and its reasoning."""
        rest = self._after_opening(raw)
        if self.opens(prompt):
            return raw if rest is None else rest
        bare = rest is None and raw.partition(self.closer)[0].strip() and not _TAG.match(raw)
        return self.opening + raw if bare else raw

    def taken_apart(self, message: Message) -> Message:
        """A message whose text is raw, with the reasoning and the reply in fields of their own."""
        before, found, reply = message["content"].rpartition(self.closer)
        if not found:
            before, reply = reply, ""
        thought = (self._after_opening(before) or before) + found
        thought = thought.removesuffix(self.bridge.strip()).removesuffix(found).strip()
        thought = "" if thought == self.opening.strip() else thought
        fields = {"reasoning_content": thought, "thinking": thought} if thought else {}
        return message | fields | {"content": reply.lstrip("\n")}

    def _after_opening(self, text: str) -> str | None:
        tag, text = self.opening.strip(), text.lstrip()
        if not (tag and text.startswith(tag)):
            return None
        return text.removeprefix(self.opening if text.startswith(self.opening) else tag)


def find_layout(template: Template, prompt: str, plain: str) -> Layout:
    """`prompt` is the text for `QUESTION`, and `plain` that of `QUESTION` answered with `PLACEHOLDER`."""
    header = plain[len(prompt) : plain.rindex(_REPLY)] if plain.startswith(prompt) else ""
    thinking = {"role": "assistant", "content": _REPLY, "reasoning_content": _THOUGHT, "thinking": _THOUGHT}
    before, shown, after = template.probe([QUESTION, thinking]).partition(_THOUGHT)
    bridge = after.partition(_REPLY)[0] if _REPLY in after else ""

    cut_at = _cutting_tag(template)
    if cut_at:
        closer = cut_at
    elif _TAG.search(bridge):
        closer = (header if _TAG.search(header) and bridge.endswith(header) else bridge).strip()
    elif prompt.rstrip().endswith(("<think>", "</think>")):  # The template only passes the usual tags on.
        closer = "</think>"
    else:
        return Layout(header)

    tags = list(_TAG.finditer(prompt))
    follows_prompt = shown and before.startswith(prompt)
    if follows_prompt and before[len(prompt) :].strip():
        opening = before[len(prompt) :]
    elif "/" in closer and _TAG.fullmatch(closer):
        opening = closer.replace("/", "", 1) + "\n"
    elif tags and (follows_prompt or not plain.startswith(prompt)) and tags[-1][0] != closer:
        opening = prompt[tags[-1].start() :]
    else:  # The empty reasoning with which another mode's prompt ends, if the template spells one out.
        empty = re.search(
            rf"({_TAG.pattern})\w*\n?(?={re.escape(closer)})", template.source.replace("\\n", "\n")
        )
        opening = empty[0] if empty else ""
    if closer not in bridge:
        bridge = f"\n{closer}\n" if closer == "</think>" else closer
    return Layout(header, opening, bridge, closer, bool(cut_at))


def _cutting_tag(template: Template) -> str:
    """The tag before which the template drops the text of an earlier answer, if there is one."""
    tags = list(dict.fromkeys(_TAG.findall(template.source)))

    def cuts(opening: str, closing: str) -> bool:
        answer = {"role": "assistant", "content": opening + _THOUGHT + closing + _REPLY}
        text = template.probe([QUESTION, answer, QUESTION], prompt=True)
        return _REPLY in text and _THOUGHT not in text

    # Some cut only from an opening tag, so every other tag is offered as that.
    return next((tag for tag in tags if cuts("".join(other for other in tags if other != tag), tag)), "")
