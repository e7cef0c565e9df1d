"""Finds which of the declared labels a reply gives, if that is beyond doubt, and each label's probability.

A label that stands alone, is tagged or is announced needs no grammar, and so is found in any language. Amid
prose it counts only in a few plain English forms, since any other sentence may deny it.
"""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from votesack_plugins.chat import bytes_of, token_at

Token: TypeAlias = Mapping[str, Any]

DECORATION = " \t\r\n*_`\"'“”‘’„«»()[]{}#>:.,!$。：，！（）「」【】\xa0"
"""What may stand around a label: spaces, markdown, quotes and punctuation."""

_DECORATED = f"[{re.escape(DECORATION)}]*"
_CLOSING = r"[*_`\"'”’]*"
# As many characters before a label as a clause mostly has.
_CONTEXT = 100

# Chinese, Japanese and Korean put no gap before a particle.
_WIDE = "\u3040-\u9fff\uac00-\ud7af"

# What stands before a label.
_TAGGED = re.compile(
    r"(?:\\(?:boxed|fbox)|[<\[](?:final.?)?(?:answer|label|choice|result|output)[>\]]|<\|begin_of_box\|>)"
    rf"(?:\\(?:text|math)[a-z]*+|[{re.escape(DECORATION)}])*+\Z",
    re.I,
)
# A label may be the whole value of a field of JSON, or of any element.
_OPENS_A_FIELD = re.compile(r"(?:\"\s*:\s*\"|<\|?\w+\|?>\s*|\[\w+\]\s*)\Z")
_CLOSES_A_FIELD = re.compile(r"\"|\s*(?:<[/|]|\[/|\Z)")
_OPTION = r"(?:(?:option|choice|opción|opção|opzione|вариант|选项) ?)?"
_ANNOUNCED = re.compile(
    r"\b(?:answer|label|class|classification|category|sentiment|verdict|rating|score|"
    rf"(?:correct|right|best) (?:choice|option)){_CLOSING}\s*(?:is\b|:|=){_DECORATED}{_OPTION}[(*]*\Z",
    re.I,
)
_ANNOUNCED_ABROAD = re.compile(
    r"(?:\b(?:antwort|lösung|réponse|respuesta|resposta|risposta|antwoord|svar(?:et)?|odpowiedź|odpověď|"
    r"vastaus|válasz|răspuns(?:ul)?|cevap|jawaban(?:nya)?|đáp án|ответ|відповідь|απάντηση|الإجابة|"
    r"الجواب|התשובה)|उत्तर|คำตอบ|答案|选项|回答|答え|正解|정답|답)"
    r"(?: (?:correcte?|correcta|correta|corretta|finale?|đúng|الصحيحة))?"
    rf"{_CLOSING}\s*(?:[:：=—-]|ist|lautet|est|es|[éè]|is|är|er|to|adalah|là|هي|คือ|是|为|為|は、?|은|는)"
    rf"{_DECORATED}(?:la |a )?{_OPTION}[(*]*\Z|[选選]{_DECORATED}\Z",
    re.I,
)
# A few words and a colon, as "Antwort:" is in a language that is not listed above.
_HEADED = re.compile(r"(?:\A|\n)[ *#>]*([^\n:：.,;?]{1,30})[:：][^\w\n]*\Z")
_SPEAKS_AGAINST = re.compile(
    r"\b(?:no[nt]?|não|nie|niet|nicht|kein\w*|pas|не\w*|wrong|in[ck]orre\w+|fals\w+|faux|fausse|erra\w+|"
    r"exclu\w+|elimin\w+|exa?mple|exemple|beispiel|unlikely)\b|[不非错錯誤違]|오답|아닌",
    re.I,
)
_DENIED = re.compile(r"(?:\b(?:not|non|never|neither|nor|than|out of)|n['’]t)[ *_\"'-]+(?:an? )?\Z", re.I)
_DOUBTED = re.compile(
    r"(?:\b(?:not|no|never|nothing|nobody|cannot|unable|hardly|whether|if|unless|doubt\w*|unlikely|unsure|"
    r"unclear|wrong|mistake\w*|might|may|could|nicht|kein\w*|pas|não|non|nichts|rien|nada|не)|n['’]t)\b[^.,;:!?\n]*\Z",
    re.I,
)
_AFFIRMED = re.compile(
    r"(?:\b(?:is|ist|est|es|[éè]|looks like|so|therefore|thus|hence|overall|answer|"
    r"was|are|(?:would|must|should|to) be|seems?|sounds?|appears?|as|say|choose|pick|select|"
    r"go with|(?:call|rate|give|consider|find) (?:it|this|that|th(?:e|is) \w+)|expresses|conveys|has)"
    r"|['’]s|\A(?:more)?),?"
    r"(?: ?\b(?:an?|very|quite|rather|somewhat|slightly|overall|therefore|thus|indeed|most|likely|"
    r"option|choice|(?:clear|most|main|large|definite|certain|general|strong|high|extreme|overwhelming|"
    rf"predominant|probab)ly)\b)*(?: -)?{_DECORATED}\Z",
    re.I,
)
# Such as a bullet, an arrow or an item's number.
_OPENING = re.compile(r"(?:\d[.)] )?[\W_]*")
_STARTS_A_LINE = re.compile(r"(?:\A|\n)[ *(]*\Z")

# What stands between two labels, or after one.
_OR = re.compile(rf"{_DECORATED}(?:/|\||\b(?:or|oder|ou|of?|или)\b|或者?|还是){_DECORATED}", re.I)
_AND = re.compile(rf"{_DECORATED}(?:[,，、和]|\b(?:and|und|et|y|e|и)\b){_DECORATED}", re.I)
_HAS_A_VERB = re.compile(r" (?:is|was)\b", re.I)
_MARKS_AN_ITEM = re.compile(r"[.)]\** +\S")
_ENDS_ITS_LINE = re.compile(r"(?:です|입니다|이다| है)?[^\w\n?？]*(?:\n|\Z)")
_ENDS_ITS_CLAUSE = re.compile(
    rf"(?:です|입니다|이다| है)?{_CLOSING}(?:[.,;:!)\]}}。，：）]|\s*<[/|]| [-–—(]|/\d)"
)
_GOES_ON_PLAINLY = re.compile(
    rf"{_CLOSING} (?:because|as|since|overall|than|out of|it|stars?|one|review|sentiment|tone|in tone)\b",
    re.I,
)
_HAS_AN_ARTICLE = re.compile(r"\ban? [*_]*\Z", re.I)
_GOES_ON_WITH_A_NOUN = re.compile(rf"{_CLOSING} [a-z]+(?:[.,!]|\Z| because)")
_HEADS_A_LOW_CHANCE = re.compile(rf"{_CLOSING} *[:=] *(?:0?\.[0-4]|0(?![.\d])|[1-4]?\d(?:\.\d+)? ?%)")
# Between two statements that disagree, these show that the later one stands.
_CONCLUDES = re.compile(
    r"\b(?:wait|actually|hmm+|mistake|correction|final\w*|reconsider\w*|so|therefore|thus|hence)\b|</\w+>",
    re.I,
)
_GOES_ON_TO_AFFIRM = re.compile(
    rf"{_CLOSING}(?:: *true|\)? is (?:the )?(?:right|correct|best|answer))\b", re.I
)
_GOES_ON_TO_DENY = re.compile(
    rf",? or\b|{_CLOSING}(?:: *(?:false|nein|no(?! \w))|\)? is (?:wrong|incorrect|not))\b", re.I
)
_HEADS_A_VALUE = re.compile(rf"{_CLOSING} *[:=]")
_GOES_ON_TO_QUALIFY = re.compile(r",? (?:but|only|at first|if)\b", re.I)
_GOES_ON_TO_OBJECT = re.compile(r"[^.!?\n]{0,60}?(?:\b(?:but|yet|although|though|however)\b|\?)", re.I)

# These labels are also plain words, as in "a good one" and "no idea", unless one of a few words follows.
_PLAIN_WORDS = ("a", "i", "no")
_CONTINUES = re.compile(r" +(?!(?:is|was|and|or|because|since|as|it|the|this|that)\b)[^\W\d]", re.I)
# One letter starts too many words to tell which was meant.
_SHORTEST_START = 2
_GAP = re.compile(r"(?<=\w)[ _-]")


class Mention(NamedTuple):
    label: str
    start: int
    end: int


def find_label(text: str, labels: Sequence[str], *, is_cut_off: bool = False) -> Mention | None:
    ranked, pattern = _pattern(tuple(labels))
    named = [Mention(ranked[(found.lastindex or 1) - 1], *found.span()) for found in pattern.finditer(text)]
    if not named:
        return _begun(text, labels) if is_cut_off else None
    named = [mention for mention in named if not _is_a_plain_word(text, mention)]
    dismissed = {*_in_a_list(text, named), *_item_marks(text, named)}
    meant = [mention for mention in named if mention not in dismissed and not _is_denied(text, mention)]
    headings = _headings(text, meant)
    meant = [mention for mention in meant if mention not in headings]
    return next(_by_clarity(text, meant, is_cut_off), None) if meant else None


def _by_clarity(text: str, meant: Sequence[Mention], is_cut_off: bool) -> Iterator[Mention]:
    """The candidates for the answer, the clearest first: tagged, a field, stated, headed, in prose."""
    yield from (late for late in reversed(meant) if _TAGGED.search(_before(text, late)) and _ends(text, late))
    fields = [mention for mention in meant if _is_a_field(text, mention)]
    if len({mention.label for mention in fields}) == 1:
        yield fields[-1]
    first, last = meant[0], meant[-1]
    opens_the_reply = bool(_OPENING.fullmatch(text, 0, first.start))
    stated = {mention for mention in meant if _is_announced(text, mention)}
    if is_alone := opens_the_reply and bool(_ENDS_ITS_LINE.match(text, first.end)):
        stated.add(first)
    rest_of_the_last_line = re.split(r"\n|</\w+>", text[: last.start])[-1] + text[last.end :]
    if not (is_cut_off or rest_of_the_last_line.strip(DECORATION)):
        stated.add(last)
    if (
        opens_the_reply
        and _ENDS_ITS_CLAUSE.match(text, first.end)
        and not _HAS_A_VERB.match(text, first.end + 1)
    ):
        stated.add(first)
    if stated:
        yield from _undisputed(text, sorted(stated, key=lambda mention: mention.start), is_alone=is_alone)
        return
    headed = [mention for mention in meant if _is_headed(text, mention)]
    if len({mention.label for mention in headed}) == 1:
        yield headed[-1]
    # Amid prose, a small letter is no choice: think of "e.g." or "x = b + c".
    in_prose = [said for said in meant if len(said.label) > 1 or text[said.start : said.end] == said.label]
    if len({mention.label for mention in in_prose}) == 1:
        yield from (mention for mention in in_prose if _is_a_conclusion(text, mention))


def _undisputed(text: str, stated: Sequence[Mention], *, is_alone: bool) -> Iterator[Mention]:
    """The statement that stands, if any. They may disagree, as "Answer: C" and "many say B" do.

    `is_alone` says that the first is the whole first line. A small model may go on to invent more examples.
    """
    rivals = [mention for mention in stated if mention.label != stated[-1].label]
    if not rivals:
        yield stated[0]
    elif _CONCLUDES.search(text, rivals[-1].end, stated[-1].start):
        yield stated[-1]
    elif is_alone:
        yield stated[0]


def _is_a_field(text: str, mention: Mention) -> bool:
    return bool(_OPENS_A_FIELD.search(_before(text, mention)) and _CLOSES_A_FIELD.match(text, mention.end))


def _ends(text: str, mention: Mention) -> bool:
    """Whether its clause ends with it, so that no word can follow that denies it."""
    return bool(_ENDS_ITS_CLAUSE.match(text, mention.end) or _ENDS_ITS_LINE.match(text, mention.end))


def _is_announced(text: str, mention: Mention) -> bool:
    before = _before(text, mention)
    if found := _ANNOUNCED.search(before):
        is_qualified = _GOES_ON_TO_QUALIFY.match(text, mention.end)
        return not (is_qualified or _DOUBTED.search(before[: found.start()]))
    if found := _ANNOUNCED_ABROAD.search(before):
        clause = re.split(r"[.,;:!?\n。，]", before[: found.start()])[-1]
        return _ends(text, mention) and not _SPEAKS_AGAINST.search(clause)
    return False


def _is_headed(text: str, mention: Mention) -> bool:
    """Whether the reply's first or last line is a heading and this label."""
    found = _HEADED.search(_before(text, mention))
    if not (found and _ENDS_ITS_LINE.match(text, mention.end)) or _SPEAKS_AGAINST.search(found[1]):
        return False
    return "\n" not in text[: mention.start].strip() or not text[mention.end :].strip(DECORATION)


def _before(text: str, mention: Mention) -> str:
    return text[max(0, mention.start - _CONTEXT) : mention.start]


def _is_a_plain_word(text: str, mention: Mention) -> bool:
    return mention.label.casefold() in _PLAIN_WORDS and bool(_CONTINUES.match(text, mention.end))


def _is_denied(text: str, mention: Mention) -> bool:
    # After a letter or a digit, a number may be the choice's own text.
    is_unlikely = len(mention.label) > 1 and _HEADS_A_LOW_CHANCE.match(text, mention.end)
    return bool(
        is_unlikely or _DENIED.search(_before(text, mention)) or _GOES_ON_TO_DENY.match(text, mention.end)
    )


def _in_a_list(text: str, named: Sequence[Mention]) -> Iterator[Mention]:
    """The mentions that are only listed, as in "A or B" and "A, B", but not in "B, and A is wrong"."""
    for first, second in pairwise(named):
        is_joined = _AND.fullmatch(text, first.end, second.start) and not _HAS_A_VERB.match(text, second.end)
        if first.label != second.label and (is_joined or _OR.fullmatch(text, first.end, second.start)):
            yield from (first, second)


def _item_marks(text: str, named: Sequence[Mention]) -> list[Mention]:
    """The "1." and "2." of numbered steps, or the "A)" and "B)" of choices that are gone through."""
    marks = [
        mention
        for mention in named
        if _MARKS_AN_ITEM.match(text, mention.end) and _STARTS_A_LINE.search(_before(text, mention))
    ]
    return marks if len({mention.label for mention in marks}) > 1 else []


def _headings(text: str, named: Sequence[Mention]) -> set[Mention]:
    """The mentions that head a value each, as in "Positive: 10%, Negative: 90%"."""
    headings = {mention for mention in named if _HEADS_A_VALUE.match(text, mention.end)}
    return headings if len({mention.label for mention in headings}) > 1 else set()


def _is_a_conclusion(text: str, mention: Mention) -> bool:
    """Whether prose affirms the label, as in "I would call this positive" or "B is correct"."""
    before = _before(text, mention)
    if _DOUBTED.search(before) or _GOES_ON_TO_OBJECT.match(text, mention.end):
        return False
    if _GOES_ON_TO_AFFIRM.match(text, mention.end):
        return True
    describes_a_noun = _HAS_AN_ARTICLE.search(before) and _GOES_ON_WITH_A_NOUN.match(text, mention.end)
    is_plain = _ends(text, mention) or describes_a_noun or _GOES_ON_PLAINLY.match(text, mention.end)
    return bool(is_plain and _AFFIRMED.search(before))


def _begun(text: str, labels: Sequence[str]) -> Mention | None:
    """For a reply that was cut off in its first words, such as "Neg": the one label that starts so."""
    start = text.strip(DECORATION)
    begun = [label for label in labels if label.casefold().startswith(start.casefold())]
    if len(begun) != 1 or len(start) < _SHORTEST_START:
        return None
    return Mention(begun[0], text.index(start), len(text))


@lru_cache(maxsize=16)
def _pattern(labels: tuple[str, ...]) -> tuple[list[str], re.Pattern[str]]:
    """The labels, longest first so that "not spam" is never "spam", and a pattern with a group for each."""
    ranked = sorted(labels, key=len, reverse=True)
    return ranked, re.compile("|".join(map(_as_a_whole_word, ranked)), re.I)


def _as_a_whole_word(label: str) -> str:
    spelt = r"[ _-]".join(map(re.escape, re.split(r"(?<=\w)[ _-](?=\w)", label)))
    before = rf"(?<![^\W_{_WIDE}])(?<!\w['’])" if _needs_a_gap(label[0]) else ""
    after = rf"(?![^\W_{_WIDE}])(?!['’]\w)" if _needs_a_gap(label[-1]) else ""
    # 5 is no part of 4.5, -5 or 4/5.
    before += r"(?<!\d[.,/])(?<![-−])" if label[0].isdigit() else ""
    after += r"(?![.,]\d*[1-9])" if label[-1].isdigit() else ""
    return f"{before}({spelt}){after}"


def _needs_a_gap(character: str) -> bool:
    """Whether a word that ends in it needs a gap before the next. Chinese and Japanese put none."""
    return character.isalnum() and unicodedata.east_asian_width(character) != "W"


def label_probabilities(
    tokens: Sequence[Token], text: str, mention: Mention, labels: Sequence[str]
) -> dict[str, float] | None:
    """Each label's probability, from the tokens at a mention in the text. None if they do not show its label.

    A label's mass is the sum over the listed tokens that spell it, such as " A" and "a", or that start it and
    no other label. Where the reply's own token starts several labels, as "very" may, the next token divides
    its probability among them. The masses are scaled to sum to 1: the probabilities given that some label is
    said. With the labels "good", "very good" and "very bad", and the reply "very bad":

        first token:   "very" 0.5, "good" 0.3, "Good" 0.2      good: 0.3 + 0.2
        second token:  " bad" 0.6, " good" 0.4                 very bad: 0.5 × 0.6, very good: 0.5 × 0.4
    """
    if (first := _first_token(tokens, text, mention, labels)) is None:
        return None
    masses, most_unlisted = _masses(tokens[first:], mention.label, labels)
    return _completed(masses, most_unlisted) if masses[mention.label] > 0 else None


def _masses(tokens: Sequence[Token], given: str, labels: Sequence[str]) -> tuple[dict[str, float], float]:
    """Follows the reply until it can be only one label. Also gives the most that an unlisted token has."""
    spellings = _spellings(tuple(labels))
    masses = dict.fromkeys(labels, 0.0)
    prefix = b""
    prefix_probability = 1.0
    most_unlisted = 0.0
    for token in tokens:
        alternatives = _alternatives(token)
        least_listed, left_over = min(alternatives.values()), 1 - sum(alternatives.values())
        most_unlisted = max(most_unlisted, prefix_probability * min(least_listed, left_over))
        chosen = bytes_of(token)
        is_settled = len(_labels_started(prefix + chosen, spellings)) <= 1
        chosen_probability = alternatives[chosen] if is_settled else alternatives.pop(chosen)
        for piece, probability in alternatives.items():
            # What does not go on with a longer label ends the short one, as " star" does after 1.
            if label := _only_label(prefix + piece, spellings) or spellings.get(_plain(prefix)):
                masses[label] += prefix_probability * probability
        if is_settled:
            return masses, most_unlisted
        prefix += chosen
        prefix_probability *= chosen_probability
    # The reply ended while a longer label was still possible.
    masses[given] += prefix_probability
    return masses, most_unlisted


def _completed(masses: dict[str, float], most: float) -> dict[str, float]:
    """Labels that were not listed share what is left, up to `most` each. Then all are scaled to sum to 1."""
    unseen = [label for label, mass in masses.items() if not mass]
    share = max(0, 1 - sum(masses.values())) / max(1, len(unseen))
    masses = masses | dict.fromkeys(unseen, min(share, most))
    total = sum(masses.values())
    return {label: mass / total for label, mass in masses.items()}


def _first_token(tokens: Sequence[Token], text: str, mention: Mention, labels: Sequence[str]) -> int | None:
    """The place of the token in which the label starts. The tokens may include the model's thinking."""
    pieces = list(map(bytes_of, tokens))
    whole = b"".join(pieces).decode(errors="surrogateescape")
    if (offset := whole.rfind(text)) >= 0:
        start = offset + mention.start
    elif (found := find_label(whole, labels)) and found.label == mention.label:
        start = found.start
    else:
        return None
    return token_at(pieces, whole, start)


def _alternatives(token: Token) -> dict[bytes, float]:
    """The probabilities of the tokens that could have stood in this place, with the one that does."""
    probabilities: dict[bytes, float] = {}
    for other in token.get("top_logprobs") or ():
        piece = bytes_of(other)
        probabilities[piece] = probabilities.get(piece, 0) + _probability(other)
    probabilities.setdefault(bytes_of(token), _probability(token))
    return probabilities


def _probability(token: Token) -> float:
    """A token's probability. JSON has no minus infinity, and servers send null in its place."""
    return 0.0 if token["logprob"] is None else math.exp(min(token["logprob"], 0))


@lru_cache(maxsize=4096)
def _plain(piece: bytes) -> bytes:
    """The form in which tokens and labels are compared."""
    text = piece.decode(errors="surrogateescape").casefold()
    return _GAP.sub(" ", text.strip(DECORATION)).encode(errors="surrogateescape")


@lru_cache(maxsize=16)
def _spellings(labels: tuple[str, ...]) -> dict[bytes, str]:
    return {spelling: label for label in labels if (spelling := _plain(label.encode()))}


def _labels_started(piece: bytes, spellings: Mapping[bytes, str]) -> list[str]:
    start = _plain(piece)
    return [label for spelling, label in spellings.items() if spelling.startswith(start)] if start else []


def _only_label(piece: bytes, spellings: Mapping[bytes, str]) -> str | None:
    """The label that this spells, or else the one that it starts."""
    started = _labels_started(piece, spellings)
    return spellings.get(_plain(piece)) or (started[0] if len(started) == 1 else None)
