"""Writes lengths of time in ISO 8601."""


def iso_duration(nanoseconds: int, months: int = 0) -> str:
    """Return a length of time such as P1DT2H0M0S. Months, which differ in length, come first."""
    seconds, rest = divmod(abs(nanoseconds), 10**9)
    clock = f"{seconds // 3600 % 24}H{seconds // 60 % 60}M{seconds % 60}{iso_fraction(rest)}S"
    start = f"{'-' * (nanoseconds < 0 or months < 0)}P{f'{abs(months)}M' if months else ''}"
    return f"{start}{seconds // 86_400}DT{clock}"


def iso_fraction(nanoseconds: int) -> str:
    """Return the fraction of a second with six digits or nine, or "" for none."""
    return f".{nanoseconds:09d}".removesuffix("000") if nanoseconds else ""
