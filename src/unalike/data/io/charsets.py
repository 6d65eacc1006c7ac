"""Text in the encodings that users' programs write, brought to UTF-8.

A table has too little prose for statistical detectors, so a legacy encoding is taken only where
what it spells is plausible and what the other spells is not.
"""

import codecs
import re
from itertools import islice

from unalike.core.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_LETTERS = "À-ÖØ-öø-ÿŠšŒœŽžŸ"
_SIGNS = "\xa0€£¥¢§©®™°±²³µ·ªº«»¼½¾¿¡\xd7÷‰…•\xb4\u2013\u2014\u2018-\u201e"
_ODD_IN_WESTERN = re.compile(
    f"[^\0-\x7f{_LETTERS}{_SIGNS}]|[{_LETTERS}]{{4}}|[ÂÃ][{_SIGNS}]"
    f"|(?<![A-Za-z{_LETTERS}])(?![\xa0«»\u2018-\u201e][{_LETTERS}]|[{_LETTERS}][\xa0»\u2018-\u201e])"
    f"(?:[^\0-\x7f][{_LETTERS}]|[{_LETTERS}][^\0-\x7f])(?![A-Za-z{_LETTERS}])"
)
_HAN_IN_A_WORD = re.compile("[a-z][\u4e00-\u9fff][a-z]")


def as_utf8(content: bytes, source: str, charset: str | None) -> tuple[bytes, list[str]]:
    """The text without a byte-order mark, and a notice if its encoding had to be judged."""
    marked = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    known = marked or _unmarked_utf16(content[:4000])
    if known in (None, "utf-8") and _is_utf8(content):
        return content.removeprefix(codecs.BOM_UTF8), []
    chosen = known or charset or _legacy(content)
    try:
        text = content.decode(chosen or "utf-8").lstrip("\ufeff").encode()
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{source}, line {line} is not {chosen or 'UTF-8'} text. Save the file as UTF-8, or "
            'name its encoding in data.charset, such as "cp1252", "gb18030" or "shift_jis".'
        ) from None
    judged = f"{source} is read as {chosen} text. If that is wrong, set data.charset."
    return text, [] if known or charset else [judged]


def _unmarked_utf16(start: bytes) -> str | None:
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) * 8 <= len(start):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _is_utf8(content: bytes) -> bool:
    """Checked in blocks, so that no copy is made."""
    decoder, step = codecs.getincrementaldecoder("utf-8")(), 1 << 22
    for start in range(0, len(content), step):
        try:
            decoder.decode(content[start : start + step], start + step >= len(content))
        except UnicodeDecodeError:
            return False
    return True


def _legacy(content: bytes) -> str | None:
    runs = re.finditer(rb"[\x80-\xff][^\n\r,;\t]*", content)
    sample = b"\n".join(content[max(r.start() - 1, 0) : r.end()] for r in islice(runs, 5000))
    western = not _ODD_IN_WESTERN.search(sample.decode("cp1252", "replace"))
    text = sample.decode("gb18030", "replace")
    han = "".join(re.findall("[\u3400-\ufeff\U00020000-\U0003ffff]", text))
    uncommon = han.encode("gb2312", "replace").count(b"?")
    chinese = "\ufffd" not in text and 10 * uncommon <= len(han) and not _HAN_IN_A_WORD.search(text)
    return None if western == chinese else "cp1252" if western else "gb18030"
