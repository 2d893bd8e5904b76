"""How a tagger's training data splits text into words, so that plain text can be split alike.

The rules are learnt from the words themselves, and saved beside the model, so they hold no word of that data
but a common abbreviation or ending. docs/formats.md describes the file.
"""

import functools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import regex

from mlmfast.errors import UsageError

WORD_RULES, FORMAT_VERSION = "word_rules.json", 2
LETTER, DIGIT, EDGE = "letter", "digit", "edge"
_CHARACTERS = {LETTER: r"[\p{L}\p{M}\p{Cf}]", DIGIT: r"\p{N}"}
_WORDLIKE = r"[\p{L}\p{M}\p{Cf}\p{N}]"
_MARKS = regex.compile(r"[^\s\p{L}\p{M}\p{Cf}\p{N}]+")
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_CLITIC = regex.compile(r"'\p{L}{1,2}|n't", regex.IGNORECASE)
_CHARACTER = regex.compile(r"(?=\S)\X")
_INITIALS = regex.compile(r"(?:\p{L}\.){2,}+")
_EMOTICON = regex.compile(r"[^\s\p{L}\p{M}\p{Cf}\p{N}]{2,3}|[:;=]-?[DPpOo3]|<3")
_ABBREVIATIONS = frozenset(
    f"{stem}."
    for stem in """
    mr mrs ms dr prof st sr sra srta jr mme mlle hr fr dra gen gov sen rep rev lt col capt sgt mt ave av blvd rd
    inc corp co ltd ltda bros dept univ no nr vol fig pp ed art approx ca etc vs cf al bzw usw ggf vgl ph.d
    jan feb mar apr jun jul aug sep sept oct nov dec
    """.split()  # noqa: SIM905
)
_MOST_MARKS, _MOST_JOINTS, _FEWEST_LONE_CHARACTERS = 3, 200, 32


class Joint(NamedTuple):
    """Punctuation that stays inside a word where it stands between these two kinds of character."""

    before: str
    marks: str
    after: str


@dataclass(frozen=True)
class WordRules:
    joints: tuple[Joint, ...]
    literals: frozenset[str]  # words that the joints would split, such as `Mr.` and `n't`
    by_character: bool  # whether each character of a script without spaces is a word
    all_characters: bool = False  # whether each character of any script is
    initials: bool = False  # whether a word such as `U.S.` stays whole

    @classmethod
    def plain(cls, all_characters: bool = False) -> Self:
        """Each mark stands alone, and so does each character of a script without spaces."""
        return cls((), frozenset(), by_character=True, all_characters=all_characters)

    @classmethod
    def learn(cls, sentences: Sequence[Sequence[str]], expects_characters: bool = False) -> Self:
        """Unless it `expects_characters`, a few words of one character do not show that all are."""
        sentences = [[_straight(word) for word in words] for words in sentences]
        counts = Counter(word for words in sentences for word in words)
        lone = {word for word in counts if _CHARACTER.fullmatch(word) or not word.strip()}
        if len(lone) == len(counts) and (expects_characters or counts.total() >= _FEWEST_LONE_CHARACTERS):
            return cls.plain(all_characters=True)
        unspaced = Counter(word in lone for word in counts.elements() if UNSPACED.match(word))
        plain = cls(_joints(sentences, counts), frozenset(), by_character=unspaced[True] > 9 * unspaced[False])
        apart = Counter(first + second for words in sentences for first, second in pairwise(words))
        whole = [word for word in counts if counts[word] > apart[word]]
        literals = {word for word in whole if _CLITIC.fullmatch(word)}
        literals |= {word for word in whole if _is_public(word) and len(list(plain.spans(word))) > 1}
        return replace(plain, literals=frozenset(literals), initials=any(map(_INITIALS.fullmatch, whole)))

    @classmethod
    def from_json(cls, saved: Any, model: str) -> Self:
        try:
            if (version := saved["format_version"]) in (1, FORMAT_VERSION):
                joints = tuple(Joint(*joint) for joint in saved["joints"])
                switches = ["by_character"] if version == 1 else ["by_character", "all_characters", "initials"]
                rules = cls(joints, frozenset(saved["literals"]), **{name: bool(saved[name]) for name in switches})
                list(rules.spans("a trial"))
                return rules
        except (KeyError, TypeError) as error:
            raise UsageError(f"{model}: its {WORD_RULES} is damaged; without the file, the tokenizer splits") from error
        raise UsageError(f"{model}: its {WORD_RULES} is of version {version}; upgrade mlmfast")

    def save(self, folder: Path) -> None:
        saved = {"format_version": FORMAT_VERSION} | asdict(self) | {"literals": sorted(self.literals)}
        (folder / WORD_RULES).write_text(json.dumps(saved))

    def can_split(self, text: str) -> bool:
        """Words in a script without spaces take a segmenter, which no rule replaces."""
        return self.by_character or not UNSPACED.search(text)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """At each word's start, the longer of what the joints allow and of the literals that stand there."""
        if self.all_characters:
            yield from (found.span() for found in _CHARACTER.finditer(text))
            return
        text, end = _straight(text), 0
        while found := self._word.search(text, end):
            start = found.start()
            initials = _INITIALS.match(text, start) if self.initials else None
            end = max(found.end(), self._literal_end(text, start), initials.end() if initials else start)
            yield start, end

    def _literal_end(self, text: str, start: int) -> int:
        for end in (start + length for length in self._literal_lengths):
            if end <= len(text) and text[start:end] in self.literals:
                cuts_a_word = end < len(text) and text[end - 1 : end + 1].isalnum()
                if not cuts_a_word:
                    return end
        return start

    @functools.cached_property
    def _literal_lengths(self) -> list[int]:
        return sorted(set(map(len, self.literals)), reverse=True)

    @functools.cached_property
    def _word(self) -> Any:
        def any_of(joints: list[Joint]) -> str:
            return "|".join(map(_pattern, sorted(joints, key=lambda joint: -len(joint.marks)))) or "(?!)"

        leading = any_of([joint for joint in self.joints if joint.before == EDGE])
        trailing = any_of([joint for joint in self.joints if joint.after == EDGE])
        inner = any_of([joint for joint in self.joints if EDGE not in (joint.before, joint.after)])
        clitics = "|".join(regex.escape(word) for word in sorted(self.literals) if _CLITIC.fullmatch(word)) or "(?!)"
        goes_on = f"(?!(?:{clitics})(?!{_WORDLIKE}))"
        if self.by_character:
            goes_on += f"(?!{UNSPACED.pattern})"
        run = f"(?:{goes_on}{_WORDLIKE})++"
        return regex.compile(rf"(?:{leading})?{run}(?:{goes_on}(?:{inner}){run})*+(?:{trailing})?|(?=\S)\X")


def _straight(text: str) -> str:
    return text.replace("’", "'")


def _pattern(joint: Joint) -> str:
    before = f"(?<!{_WORDLIKE})" if joint.before == EDGE else f"(?<={_CHARACTERS[joint.before]})"
    after = f"(?!{_WORDLIKE})" if joint.after == EDGE else f"(?={_CHARACTERS[joint.after]})"
    return before + regex.escape(joint.marks) + after


@functools.lru_cache(maxsize=2**14)
def _kind(character: str) -> str:
    return next((kind for kind, pattern in _CHARACTERS.items() if regex.match(pattern, character)), EDGE)


def _joints(sentences: Sequence[Sequence[str]], counts: Counter[str]) -> tuple[Joint, ...]:
    """Those whose marks stand inside a word more often than they are a word between the same neighbours."""
    inside: Counter[Joint] = Counter()
    for word, count in counts.items():
        for found in _MARKS.finditer(word):
            start, end = found.span()
            if end - start <= _MOST_MARKS:
                inside[Joint(_kind(word[start - 1 : start]), found.group(), _kind(word[end : end + 1]))] += count
    marks = {joint.marks for joint in inside}
    apart: Counter[Joint] = Counter()
    for words in sentences:
        for last, word, following in zip(["", *words], words, [*words[1:], ""], strict=False):
            if word in marks:
                before, after = _kind(last[-1:]), _kind(following[:1])
                apart.update({Joint(before, word, after), Joint(before, word, EDGE), Joint(EDGE, word, after)})

    def holds(joint: Joint) -> bool:
        # In plain text, a comma or a stop that parts two numbers has a space after it.
        is_in_a_number = joint.before == joint.after == DIGIT and joint.marks in (".", ",", ":")
        return (joint.before, joint.after) != (EDGE, EDGE) and (is_in_a_number or inside[joint] > apart[joint])

    return tuple(filter(holds, (joint for joint, _ in inside.most_common())))[:_MOST_JOINTS]


def _is_public(word: str) -> bool:
    """Any other word may be a name, an address or a password."""
    return word.casefold() in _ABBREVIATIONS or _EMOTICON.fullmatch(word) is not None
