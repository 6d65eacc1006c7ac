"""Numbers as spreadsheets dress them: 1.234,5 and $1,200 and 12% and (3.5) and 1:30:00."""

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
    seconds = _seconds(plain)
    return parts.select(
        first=pl.coalesce(factor * _value(".", ","), seconds),
        second=pl.coalesce(factor * _value(",", "."), seconds),
        sign=pl.coalesce("before", "after"),
    )


def _seconds(words: pl.Series) -> pl.Series:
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
