"""Takes secrets out of a command line. Where it is unsure, it hides too much."""

import re
from collections.abc import Iterator, Sequence

MASK = "***"
# Searching one argument takes quadratic time at worst.
_MOST_CHARACTERS = 6000

_SECRET_WORD = re.compile(
    r"\w*(password|passwd|passphrase|secret|credential|apikey|accesskey|privatekey)s?"
    r"|pwd|authorization|cookie"
)
# These have innocent uses, so they count when they end a name: --hf-token, not --token-budget.
_LAST_WORD = re.compile(r"\w*token|(wandb|ssh|auth|license)?key|auth|pass|pw|pat|sig|signature")
_INNOCENT_BEFORE = re.compile(
    "bos|eos|pad|unk|sep|cls|mask|start|end|stop|special|image|placeholder|per|max|first|next"
    "|text|label|input|output|target|metric|sort|prompt|forward|backward"
)
_WORDS = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_RANDOM = re.compile(r"(?=.*\d)[\w+/=-]{16,}")

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ANOTHER_FLAG = re.compile(r"--[a-z][\w.-]*(=.*)?|-[A-Za-z]", re.DOTALL)
_ASSIGNMENT = re.compile(r"([+\w.-]+)=(.+)", re.DOTALL)
# Inside one argument, such as a script for `sh -c`, some JSON, or a header.
_INNER_NAME = re.compile(r"""(?<![\w.-])(-[\w.-]++\s++(?!--)|[\w.-]++\\?["']?\s*+[=:](?!//)\s*+)""")
_INNER_VALUE = re.compile(r"""(?i:(bearer|basic|token)\s+)?("(\\.|[^"\\])*"|'[^']*'|\S+)""")

_URL_USER = re.compile(r"(?<=://)([^\s/@:]{0,256}:[^\s@]{0,2048}@)?([^\s/]{0,2048}@)?")
_URL_QUERY = re.compile(r"""(://[^\s?]{0,2048}\?)([^\s"']+)""")
_WEBHOOK = re.compile(r"""(hooks\.slack\.com/\w+/|discord(app)?\.com/api/webhooks/)[^\s"']+""")
_KNOWN_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])("
    r"(hf|gh[pousr]|gsk)_[A-Za-z0-9]{20,}"
    r"|(sk-|glpat-|xox[a-z]-|github_pat_|wandb_v1_|AIza)[\w-]{20,}"
    r"|ya29\.[\w.-]{20,}"
    r"|(AKIA|ASIA)[A-Z0-9]{16}"
    r"|eyJ[\w-]{8,4096}\.[\w-]{8,}\.[\w-]*"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*)"
)


def mask_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """One for each of them."""
    before = ""
    for argument in arguments:
        is_value = _FLAG.fullmatch(before) and not _ANOTHER_FLAG.fullmatch(argument)
        # A shell's script may start with an assignment, whose value ends at the first space.
        pair = before != "-c" and _ASSIGNMENT.fullmatch(argument)
        if is_value and _is_secret(before, argument):
            yield MASK
        elif pair and _is_secret(pair[1], pair[2]):
            yield f"{pair[1]}={MASK}"
        else:
            yield _mask_text(argument)
        before = argument


def _is_secret(name: str, value: str) -> bool:
    words = [word.lower() for word in _WORDS.findall(name)]
    if any(map(_SECRET_WORD.fullmatch, words)):
        return True
    if not any(map(_LAST_WORD.fullmatch, words)):
        return False
    is_innocent = len(words) > 1 and _INNOCENT_BEFORE.fullmatch(words[-2])
    return bool((_LAST_WORD.fullmatch(words[-1]) and not is_innocent) or _RANDOM.fullmatch(value))


def _mask_text(text: str) -> str:
    if len(text) > _MOST_CHARACTERS:
        # The cut may have made a secret unrecognizable, so the end is dropped too.
        return _mask_text(text[:_MOST_CHARACTERS])[: -_MOST_CHARACTERS // 2] + "..."
    text = _URL_USER.sub(lambda user: user[0] and f"{MASK}@", text)
    text = _URL_QUERY.sub(_mask_query, text)
    text = _WEBHOOK.sub(rf"\1{MASK}", text)
    text = _KNOWN_SHAPES.sub(MASK, text)
    pieces, done = [], 0
    for name in _INNER_NAME.finditer(text):
        value = name.start() >= done and _INNER_VALUE.match(text, name.end())
        if value and _is_secret(name[0], value[0].strip("\"'")):
            pieces += [text[done : name.end()], MASK]
            done = value.end()
    return "".join(pieces) + text[done:]


def _mask_query(url: re.Match[str]) -> str:
    """All of a signed one, since its other fields name the account."""
    fields = (field.partition("=") for field in url[2].split("&"))
    is_signed = any(_is_secret(name, value) for name, _, value in fields)
    return url[1] + MASK if is_signed else url[0]
