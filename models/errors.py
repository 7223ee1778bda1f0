"""Errors that a user can correct. Each message names the parameter, its value and the fix."""


class EchosweepError(Exception):
    """The base class of errors that are reported as a message, without a traceback."""


class InputError(EchosweepError):
    """An input file or an option is invalid or ambiguous."""


class LimitError(InputError):
    """An input exceeds a configured limit."""


class ModelError(EchosweepError):
    """An exported model or a checkpoint is missing, corrupt or incompatible."""


class EngineError(EchosweepError):
    """An engine is unavailable on this host, or failed its self-check."""
