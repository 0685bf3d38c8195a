"""Parses a catalog's URL. No message repeats the URL, since it may hold a password."""

from ckptfs.errors import Unreachable, UsageError

AUTO = "auto"
"""Stands in place of a URL, for a private catalog that one of the nodes runs."""
_FORM = "Write it as postgresql://user:password@host/database, with %40 for an @ in the password."


def require_driver() -> None:
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise UsageError(
            "A catalog in PostgreSQL needs psycopg. Run `pip install '.[postgres]'` in ckptfs's source."
        ) from None


def parse_address(url: str) -> tuple[dict[str, str], str]:
    """Return libpq's parameters, and the URL without its credentials."""
    require_driver()
    from psycopg import Error
    from psycopg.conninfo import conninfo_to_dict

    try:
        parameters = {name: str(value) for name, value in conninfo_to_dict(check_url(url)).items()}
    except Error:
        raise UsageError(f"The catalog's URL cannot be read. {_FORM}") from None
    host, port, database = (parameters.get(name, "") for name in ("host", "port", "dbname"))
    # An @ or / in the password would push the rest of it into one of these.
    if "@" in host + database or port.strip("0123456789,"):
        raise UsageError(f"The catalog's URL cannot be read. {_FORM}")
    return parameters, f"postgresql://{host}{port and ':'}{port}/{database}"


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or ["no reason given"])[0].rstrip(".")


def unreachable(address: str, error: BaseException, advice: str | None = None) -> Unreachable:
    advice = "Check --catalog." if advice is None else advice
    return Unreachable(f"The catalog {address} cannot be reached: {first_line(error)}. {advice}".strip())


def parse_catalog(value: object) -> str:
    return AUTO if value == AUTO else check_url(value)


def check_url(value: object) -> str:
    if not isinstance(value, str) or not value.startswith(("postgresql://", "postgres://")):
        raise UsageError(f"It is not a PostgreSQL URL, nor `auto`. {_FORM}")
    return value
