"""The ways a command ends badly. Each carries its exit status and is shown without a traceback."""

SAVED_BUT_UNFINISHED = 75  # EX_TEMPFAIL, on which schedulers restart a job


class TxlError(Exception):
    """The work failed through no fault of the input."""

    status = 1


class InputError(TxlError, ValueError):
    """A setting, file or device is wrong. The message names the cause and the fix."""

    status = 2
