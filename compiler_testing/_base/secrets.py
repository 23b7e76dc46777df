"""Telling which text may be a secret, by its name and by its shape."""

from __future__ import annotations

import os
import re

HIDDEN = "<hidden>"

SECRETS_NAME = re.compile(
    r"TOKEN|SECRET|PASS|PWD|CRED|AUTH|LOGIN|COOKIE|API.?KEY|ACCESS.?KEY|KEY\b|_UR[LI]|[._'](?:[SA]K|PAT|DSN|PIN|PW)\b",
    re.IGNORECASE,
)
_SHAPES = (
    r"://[^/\s]*@|://\S*\?",  # a login or a query in a URL
    r"\b(?:Bearer|Basic) ",  # HTTP's Authorization header
    r"\b(?:sk-|hf_[A-Za-z]{20}|gh[pousr]_|xox[a-z]-|glpat-)[\w-]{10}",  # the prefixes of well-known services
    r"\b[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b",  # a UUID
)
_LONG_RUN = r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20}"
_SECRETS_TEXT = re.compile("|".join([*_SHAPES, _LONG_RUN]))
# In running text a long run needs several digits, or a class name such as Qwen2ForQuestionAnswering would be hidden.
_IN_RUNNING_TEXT = re.compile(rf"(?:{'|'.join(_SHAPES)}|(?=(?:[A-Za-z]*\d){{3}}){_LONG_RUN})[^\s'\"(),\]]*")
# Such as "fast", "max-autotune", "float32", "cuda:0" and "1".
WORD = re.compile(r"(?=.{0,20}\Z)(?:[A-Za-z]+(?:[-_ .][A-Za-z]+)*:?)?\d{0,2}")
_LITERAL = re.compile(r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\"")
# In Dynamo's messages, these markers are followed by a value of the user's rather than a name.
_BEFORE_VALUES = re.compile(r" [=!]= |\((?:str|bytes|tuple|list|dict|frozenset): ")
_SHORTEST_VALUE = 6


def _values_in_environment() -> list[str]:
    """List the values of the variables named like secrets, longest first. Paths such as $PWD are left out."""
    values = [os.environ[name] for name in os.environ if SECRETS_NAME.search(name)]
    return sorted((text for text in values if len(text) >= _SHORTEST_VALUE and not os.path.isabs(text)), key=len)[::-1]


def looks_secret(text: str) -> bool:
    return bool(_SECRETS_TEXT.search(text)) or any(value in text for value in _values_in_environment())


def shown_key(container: str, key: str | bytes) -> str:
    """Return a key as shown in an entry's name, hidden if need be: a cache of clients may be keyed by token."""
    text = os.fsdecode(key)
    if looks_secret(text) or (SECRETS_NAME.search(container) and not WORD.fullmatch(text)):
        return HIDDEN
    return repr(key)


def masked(text: str) -> str:
    """Hide whatever looks like a secret in running text, such as an error's message."""
    for value in _values_in_environment():
        text = text.replace(value, HIDDEN)
    return _IN_RUNNING_TEXT.sub(HIDDEN, text)


def shown_id(owner: str) -> str:
    """Return a test's id for a file that is committed. A parameter may have come from a secret variable."""
    name, bracket, parameters = owner.partition("[")
    for value in _values_in_environment() if parameters else ():
        if not WORD.fullmatch(value):
            parameters = parameters.replace(value, HIDDEN)
    return name + bracket + parameters


def without_values(text: str) -> str:
    """Hide the strings that Dynamo quotes in a guard or a graph break, except the words that a leak's report shows."""
    start = _BEFORE_VALUES.search(text)
    if start is None:
        return masked(text)

    def shown(literal: re.Match[str]) -> str:
        is_word = WORD.fullmatch(literal[0][1:-1]) and not SECRETS_NAME.search(text[: start.end() + literal.start()])
        return literal[0] if is_word else HIDDEN

    return masked(text[: start.end()] + _LITERAL.sub(shown, text[start.end() :]))
