"""The log of a mount's processes: lines of text, or one JSON object a line."""

import json
import logging
from datetime import UTC, datetime

from ckptfs.text.escaping import escaped


class TextFormatter(logging.Formatter):
    """Writes one line for each message, with no control characters. Only a traceback has more lines."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escaped(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(escaped, super().format(record).split("\n")))


class _Json(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        entry = getattr(record, "facts", {}) | {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._role,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_log(role: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    text = TextFormatter(f"%(asctime)s {role} %(levelname)s %(message)s")
    handler.setFormatter(_Json(role) if log_format == "json" else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for layer in ("ckptfs", "ckptfs_accel", "ckptfs_lifecycle", "__main__"):
        logging.getLogger(layer).setLevel(logging.INFO)
    logging.raiseExceptions = False  # The log's disk may be full.
