"""Converts exceptions to messages for the command line."""

import sys

from tempcf.errors import TempcfError


def format_user_error(error: Exception) -> str | None:
    """Return the message to print for `error`, or None if it is an internal error that needs its traceback."""
    if isinstance(error, TempcfError):
        return str(error)
    if "JAVA_GATEWAY_EXITED" in str(error):
        return "Spark could not start Java. Install Java 17 or 21, and check JAVA_HOME."
    if isinstance(error, MemoryError):
        return "Out of memory. Use more --workers, or lower --memory-gib so that the ratings are streamed."
    if isinstance(error, OSError) and not isinstance(error, ConnectionError):
        from tempcf.settings.paths import redact_secrets

        return redact_secrets(str(error))
    if "pyspark" in sys.modules:
        from tempcf.spark.errors import explain_spark_error

        # A TempcfError raised in a Spark task reaches the driver as the last line of a traceback.
        _, marker, message = str(error).rpartition("tempcf.errors.TempcfError: ")
        return message.partition("\n")[0] if marker else explain_spark_error(error)
    return None
