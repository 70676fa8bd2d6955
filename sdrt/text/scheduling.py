"""Prompts that change from step to step, as in A1111: [from:to:when], [to:when], [from::when] and [this|that]."""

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
    rules = {rule for text in texts for rule in _rules(text)}
    variants: dict[tuple[str, ...], int] = {}
    variant_of_picks: dict[tuple[int, ...], int] = {}
    by_step = []
    for step in range(steps):
        picks = tuple(rule.pick(step) for rule in rules)
        if picks not in variant_of_picks:
            if len(variant_of_picks) == MAX_VARIANTS:
                raise SettingError(
                    f"the prompt's [from:to:when] and [this|that] combine in more than {MAX_VARIANTS} ways. Use fewer."
                )
            variant = tuple(_render(text, step) for text in texts)
            variant_of_picks[picks] = variants.setdefault(variant, len(variants))
        by_step.append(variant_of_picks[picks])
    return Schedule(list(variants), by_step)


def _parse(prompt: str, steps: int) -> _Text:
    stack = [_Bracket("")]
    for piece in _PIECES.findall(prompt):
        inner = stack[-1]
        if piece in _CLOSERS:
            check_depth(len(stack))
            stack.append(_Bracket(piece))
        elif piece == _CLOSERS.get(inner.opener):
            stack.pop()
            choice = _choice(inner, steps) if piece == "]" else None
            stack[-1].fields[-1] += [choice] if choice else [*inner.as_typed(), piece]
        elif piece in (":", "|"):
            inner.separators.append(piece)
            inner.fields.append([])
        else:
            inner.fields[-1].append(piece)
    return [item for bracket in stack for item in bracket.as_typed()]


def _choice(bracket: _Bracket, steps: int) -> _Choice | None:
    """`when` is a fraction of the steps if it has a point, and otherwise a count of them."""
    if set(bracket.separators) == {"|"}:
        return _Choice(_Cycle(len(bracket.fields)), bracket.fields)
    *options, last = bracket.fields
    if bracket.separators not in ([":"], [":", ":"]) or len(last) != 1 or not isinstance(last[0], str):
        return None
    if not (when := _WHEN.fullmatch(last[0])):
        return None
    after = float(when[1]) * (steps if "." in when[1] else 1)
    before = options[0] if len(options) == 2 else []
    return _Choice(_Switch(int(min(max(after, 0), steps))), [before, options[-1]])


def _rules(text: _Text) -> Iterator[_Switch | _Cycle]:
    for item in text:
        if isinstance(item, _Choice):
            yield item.rule
            for option in item.options:
                yield from _rules(option)


def _render(text: _Text, step: int) -> str:
    return "".join(x if isinstance(x, str) else _render(x.options[x.rule.pick(step)], step) for x in text)
