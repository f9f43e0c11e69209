"""The two errors that reach a user."""

REPLICA_FAILURE = "replica_failure"  # the code of a request that was lost with its replicas


class RequestError(Exception):
    """One request cannot be served. `param` names the field at fault, and `status` is the HTTP status."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = retry_after


class StartupError(Exception):
    """The server cannot start. The message is one line for the user."""
