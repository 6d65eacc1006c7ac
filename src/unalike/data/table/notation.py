"""Numbers as spreadsheets dress them (1.234,5 and $1,200 and 12%), and dates as days since 1970.

Each word is read both ways where notations differ. `Cells` then settles which a file uses.
"""

import polars as pl

_SIGN = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|CNY|RMB|JPY|kr\.?|zł|元)"
_DRESSED = (
    rf"^(?<open>\()?(?<minus>[-+])?(?<before>{_SIGN}|%)?\s*(?<inner>-)?"
    r"(?<body>[.,]?[0-9](?:[0-9.,'\s]*[0-9])?)(?<power>[eE][-+]?[0-9]+)?"
    rf"\s?(?<after>{_SIGN}|%)?(?<trailing>-)?(?<close>\))?$"
)
_CLOCK = (
    r"^(?:(?<days>-?[0-9]+) days?,? \+?)?(?<minus>-)?"
    r"(?<hours>[0-9]+):(?<minutes>[0-5][0-9]):(?<seconds>[0-5][0-9](?:\.[0-9]+)?)$"
)
_PLAINER = {chr(0xFEE0 + ord(mark)): mark for mark in "0123456789.,-+%"} | {
    "\u2212": "-",
    "\u2013": "-",
    "\u2019": "'",
}


def read_numerals(words: pl.Series) -> pl.DataFrame:
    """Each word's value with a decimal point (`first`) and with a decimal comma (`second`).

    A value is null where the word is no number in that form. `sign` is its currency or percent
    sign, which is dropped: 12% is 12. A duration or a time of day is its seconds.
    """
    plain = words.str.replace_many(_PLAINER)
    # Accountants write $ (12), and SAP writes 12- EUR.
    plain = plain.str.replace(rf"^({_SIGN})\s*\(", "($1").str.replace(rf"-\s*({_SIGN})$", "${1}-")
    parts = plain.str.extract_groups(_DRESSED).struct.unnest()
    has = {name: pl.col(name).is_not_null() for name in parts.columns}
    minuses = pl.sum_horizontal(has["open"], pl.col("minus") == "-", has["inner"], has["trailing"])
    sound = (has["open"] == has["close"]) & (minuses <= 1)
    factor = pl.when(sound).then(1.0 - 2.0 * minuses)
    seconds = _read_durations(plain)
    return parts.select(
        first=pl.coalesce(factor * _value(".", ","), seconds),
        second=pl.coalesce(factor * _value(",", "."), seconds),
        sign=pl.coalesce("before", "after"),
    )


def _read_durations(words: pl.Series) -> pl.Series:
    parts = words.str.extract_groups(_CLOCK).struct.unnest()
    days, hours, minutes, seconds = parts.drop("minus").cast(pl.Float64)
    sign = 1 - 2 * parts["minus"].is_not_null().cast(pl.Float64)
    return days.fill_null(0) * 86400 + sign * (hours * 3600 + minutes * 60 + seconds)


def _value(decimal: str, thousands: str) -> pl.Expr:
    mark = rf"[{thousands}'\s]"
    lakhs = "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" * (thousands == ",")
    form = rf"^(?:[0-9]*|[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{3}})+{lakhs})(?:[{decimal}][0-9]+)?$"
    body = pl.col("body")
    digits = body.str.replace_all(mark, "").str.replace(",", ".", literal=True)
    value = (digits + pl.col("power").fill_null("")).cast(pl.Float64, strict=False)
    return pl.when(body.str.contains(form) & value.is_finite()).then(value)


_DATED = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?<date>.{6,20}?)"
    r"(?:(?:[t:]|,? +)(?<hour>[01]?[0-9]|2[0-3])[:.h](?<minute>[0-5][0-9])"
    r"(?:[:.](?<second>[0-5][0-9](?:\.[0-9]+)?))? ?(?<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?<side>[-+])(?<hours>[0-9]{2}):?(?<minutes>[0-9]{2})?)?)?$"
)
_DAY, _YEAR, _NAME = "([0-9]{1,2})(?:st|nd|rd|th)?", "([0-9]{4})", r"([a-zäéû]{3,9})\.?"
_ANY_YEAR = "([0-9]{4}|[0-9]{2})"
_SPELLINGS = {
    f"{_YEAR}[-/.年]([0-9]{{1,2}})[-/.月]([0-9]{{1,2}})日?": "$1 $2 $3",
    rf"([0-9]{{1,2}})\. ?([0-9]{{1,2}})\. ?{_YEAR}": "$3 $2 $1",
    r"([0-9]{2})\.([0-9]{2})\.([0-9]{2})": "$3 $2 $1",
    rf"{_DAY}\.?[- /]?{_NAME},?[- /]?{_ANY_YEAR}": "$3 $2 $1",
    f"{_NAME}[- ]{_DAY},?[- ]{_ANY_YEAR}": "$3 $1 $2",
    f"{_NAME}[- ]{_YEAR}": "$2 $1 1",
}
_EITHER_ORDER = f"([0-9]{{1,2}})[-/]([0-9]{{1,2}})[-/]{_ANY_YEAR}"
_MONTHS = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
)
_NUMBERS = {"mrz": "3"} | {
    spelled: str(number)
    for months in _MONTHS
    for number, month in enumerate(months.split(), 1)
    for spelled in (month, month[:3], month[:4])
    if spelled != "jui"
}


def read_dates(words: pl.Series) -> pl.DataFrame:
    """Each word's value with the day first (`first`) and with the month first (`second`).

    A value is null where the word is no date in that order. Times with a zone are brought to UTC.
    `short` marks years of two digits, which are taken to lie from 1969 to 2068.
    """
    plain = words.str.to_lowercase().str.replace_all(r"\s", " ")
    parts = plain.str.extract_groups(_DATED).struct.unnest()
    parts = parts.with_columns(
        first=_ordered(_SPELLINGS | {_EITHER_ORDER: "$3 $2 $1"}),
        second_order=_ordered(_SPELLINGS | {_EITHER_ORDER: "$3 $1 $2"}),
    )
    return parts.select(
        first=_days("first") + _seconds() / 86400,
        second=_days("second_order") + _seconds() / 86400,
        short=pl.col("first").str.contains("^[0-9]{2} "),
    )


def _ordered(spellings: dict[str, str]) -> pl.Expr:
    """Year, month and day, parted by spaces."""
    date = pl.col("date")
    return pl.coalesce(
        pl.when(date.str.contains(f"^{form}$")).then(date.str.replace(f"^{form}$", order))
        for form, order in spellings.items()
    )


def _days(column: str) -> pl.Expr:
    year, month, day = (pl.col(column).str.split(" ").list.get(index) for index in range(3))
    century = (
        pl.when(year.str.len_bytes() > 2).then(pl.lit("")).when(year < "69").then(pl.lit("20"))
    )
    spelled = pl.concat_str(
        century.otherwise(pl.lit("19")) + year, month.replace(_NUMBERS), day, separator="-"
    )
    return spelled.str.to_date("%Y-%m-%d", strict=False).cast(pl.Float64)


def _seconds() -> pl.Expr:
    hour, minute, second, hours, minutes = (
        pl.col(name).cast(pl.Float64).fill_null(0)
        for name in ("hour", "minute", "second", "hours", "minutes")
    )
    half = pl.col("half")
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    ahead = pl.when(pl.col("side") == "-").then(-1).otherwise(1) * (hours * 60 + minutes)
    return (hour * 60 + minute - ahead) * 60 + second
