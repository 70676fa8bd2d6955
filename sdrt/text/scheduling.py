"""Prompts that change from step to step, which A1111 calls prompt editing.

The forms are [from:to:when], [to:when], [from::when] and [this|that].
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from sdrt.errors import SettingError
from sdrt.text.emphasis import NUMBER, check_depth

MAX_VARIANTS = 32

_PIECES = re.compile(r"\\.|[^][()|:\\]+|.", re.DOTALL)
_WHEN = re.compile(rf"\s*+({NUMBER})\s*+")
_CLOSERS = {"[": "]", "(": ")"}


@dataclass(frozen=True)
class _Switch:
    """Takes the second option once `after` steps are done."""

    after: int

    def pick(self, step: int) -> int:
        return int(step >= self.after)


@dataclass(frozen=True)
class _Cycle:
    """Takes each option in turn."""

    period: int

    def pick(self, step: int) -> int:
        return step % self.period


class _Choice(NamedTuple):
    rule: _Switch | _Cycle
    options: list["_Text"]


_Text: TypeAlias = list[str | _Choice]


@dataclass
class _Bracket:
    """An open bracket, and what it holds so far, cut at each : and | of its own."""

    opener: str
    fields: list[_Text] = field(default_factory=lambda: [[]])
    separators: list[str] = field(default_factory=list)

    def as_typed(self) -> _Text:
        """Return its content as text, with the marks put back, for a bracket that is no choice."""
        text: _Text = []
        for mark, content in zip([self.opener, *self.separators], self.fields, strict=True):
            text += [mark, *content]
        return text


class Schedule(NamedTuple):
    variants: list[tuple[str, ...]]  # each distinct form of the prompts
    by_step: list[int]  # which variant each step takes


def parse_schedule(prompts: Sequence[str], steps: int) -> Schedule:
    """Work out what a prompt and its negative say at each step."""
    texts = [_parse(prompt, steps) for prompt in prompts]
    rules: set[_Switch | _Cycle] = set()
    for text in texts:
        rules.update(_rules(text))

    variants: dict[tuple[str, ...], int] = {}  # with their numbers
    variant_of_picks: dict[tuple[int, ...], int] = {}  # so that few steps need rendering
    by_step = []
    for step in range(steps):
        picks = tuple(rule.pick(step) for rule in rules)
        if picks not in variant_of_picks:
            if len(variant_of_picks) == MAX_VARIANTS:
                raise SettingError(
                    f"the prompt's [from:to:when] and [this|that] combine in more than {MAX_VARIANTS} ways. Use fewer."
                )
            variant = tuple(_render(text, step) for text in texts)
            if variant not in variants:
                variants[variant] = len(variants)
            variant_of_picks[picks] = variants[variant]
        by_step.append(variant_of_picks[picks])
    return Schedule(list(variants), by_step)


def _parse(prompt: str, steps: int) -> _Text:
    """Parse a prompt into text and choices. Brackets that are no choice stay as they were typed."""
    stack = [_Bracket("")]
    for piece in _PIECES.findall(prompt):
        inner = stack[-1]
        if piece in _CLOSERS:
            check_depth(len(stack))
            stack.append(_Bracket(piece))
        elif piece == _CLOSERS.get(inner.opener):
            stack.pop()
            outer_field = stack[-1].fields[-1]
            choice = _choice(inner, steps) if piece == "]" else None
            if choice:
                outer_field.append(choice)
            else:
                outer_field.extend([*inner.as_typed(), piece])
        elif piece in (":", "|"):
            inner.separators.append(piece)
            inner.fields.append([])
        else:
            inner.fields[-1].append(piece)

    text: _Text = []
    for bracket in stack:  # the whole prompt, and then brackets that were never closed
        text += bracket.as_typed()
    return text


def _choice(bracket: _Bracket, steps: int) -> _Choice | None:
    """Read a square bracket as a choice, if it is one.

    `when` is a fraction of the steps if it has a point, and otherwise a count of them.
    """
    if set(bracket.separators) == {"|"}:
        return _Choice(_Cycle(len(bracket.fields)), bracket.fields)
    if bracket.separators == [":", ":"]:
        before, after, last = bracket.fields
    elif bracket.separators == [":"]:
        before = []
        after, last = bracket.fields
    else:
        return None

    if len(last) != 1 or not isinstance(last[0], str):
        return None
    when = _WHEN.fullmatch(last[0])
    if not when:
        return None
    step = float(when[1])
    if "." in when[1]:
        step *= steps
    step = min(max(step, 0), steps)
    return _Choice(_Switch(int(step)), [before, after])


def _rules(text: _Text) -> Iterator[_Switch | _Cycle]:
    """Yield the rule of every choice, nested ones included."""
    for item in text:
        if isinstance(item, _Choice):
            yield item.rule
            for option in item.options:
                yield from _rules(option)


def _render(text: _Text, step: int) -> str:
    """Write out what a text says at one step."""
    pieces = []
    for item in text:
        if isinstance(item, _Choice):
            option = item.options[item.rule.pick(step)]
            pieces.append(_render(option, step))
        else:
            pieces.append(item)
    return "".join(pieces)
