"""How services log: lines for people, or with ELASTRAIN_LOG_FORMAT=json one object a line."""

import datetime
import json
import logging
import os
import sys

from elastrain.base import tracing
from elastrain.base.errors import InvalidInputError


class _JsonFormatter(logging.Formatter):
    """A record can bring `job` and `traceparent` as extras."""

    def format(self, record: logging.LogRecord) -> str:
        traceparent = getattr(record, "traceparent", "") or tracing.current_traceparent()
        fields = {
            "time": datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "job_id": getattr(record, "job", ""),
            "trace_id": "".join(traceparent.split("-")[1:2]),
            "traceback": self.formatException(record.exc_info) if record.exc_info else "",
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def announce(message: str) -> None:
    """A sentence for whoever started the service, which must not break a log that a program reads."""
    if os.getenv("ELASTRAIN_LOG_FORMAT") == "json":
        logging.getLogger("elastrain").info(message)
    else:
        print(message, file=sys.stderr, flush=True)


def set_up() -> None:
    formatters = {
        "text": logging.Formatter("%(asctime)s %(levelname)s %(message)s"),
        "json": _JsonFormatter(),
    }
    if (name := os.getenv("ELASTRAIN_LOG_FORMAT") or "text") not in formatters:
        raise InvalidInputError(f'ELASTRAIN_LOG_FORMAT is "{name}". Set it to text or json.')
    handler = logging.StreamHandler()
    handler.setFormatter(formatters[name])
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(name == "json")
    logging.getLogger("alembic").setLevel(logging.WARNING)
