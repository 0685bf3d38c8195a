"""Guesses whether credentials that are refused were wrong all along, or are being replaced.

The server's answer does not say. Wrong ones should fail at once, and replaced ones are worth waiting for.
"""

from ckptfs.remote.base import RemoteOptions

_accepted: set[RemoteOptions] = set()
_expected = False


def note_accepted(spec: RemoteOptions) -> None:
    _accepted.add(spec)


def expect_rotation() -> None:
    """Treat every refusal as a rotation.

    This is for a mount's processes, since the command that started them has already tried the credentials.
    """
    global _expected
    _expected = True


def may_be_rotating(spec: RemoteOptions) -> bool:
    return _expected or spec in _accepted
