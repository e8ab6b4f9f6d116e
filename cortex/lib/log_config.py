"""Applies `CORTEX_LOG_CONFIG_FILE`: the `logging` module's dictConfig, as YAML."""

from pathlib import Path

from cortex.config.document import Document
from cortex.lib.log import logger


def apply_log_config(path: Path) -> None:
    from logging.config import dictConfig

    if not path.is_file():  # Cortex always set the variable, to a file in its own images
        logger.warning("CORTEX_LOG_CONFIG_FILE: there is no %s, so logging stays as it is", path)
        return
    document = Document.read(str(path), path)
    try:
        dictConfig({**document.value, "disable_existing_loggers": False})
    except (ValueError, TypeError, AttributeError, ImportError) as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise document.error((), f"not a logging configuration: {error}{cause}") from None
