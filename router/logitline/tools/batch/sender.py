"""From one row to its result. Only what is wrong with a row itself is written, so a retry changes no byte."""

from functools import partial
from typing import Any

from logitline.errors import REPLICA_FAILURE, RequestError, StartupError
from logitline.tools.backends import Poster
from logitline.tools.batch import routes
from logitline.tools.batch.rows import Error, Request, Result, Row
from logitline.tools.client import describe, error_message
from logitline.tools.patience import Patience


class Sender:
    def __init__(self, backend: Poster, patience: Patience) -> None:
        self._backend = backend
        self._patience = patience
        self._replies = 0

    async def check(self) -> None:
        """Ends the run unless the fleet gives a token."""
        probe = Request("probe", "/generate", {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}})
        await self._patience.at_start("run the batch", partial(self._post, probe))

    async def send(self, row: Row) -> Result | None:
        """None if replicas died under it, which may be another row's doing: see `send_alone`."""
        if isinstance(row.task, Error):
            return row.failed(row.task)
        while True:
            replies = self._replies
            try:
                return row.answered(200, await self._patience.for_row(partial(self._post, row.task)))
            except RequestError as error:
                if error.status in (400, 413) or error.code == "model_not_found":
                    return row.answered(error.status, _error_body(error))
                if error.code == REPLICA_FAILURE:
                    return None
                # A queue that is full of our own rows is no reason to give up while they are being served.
                if error.status != 429 or self._replies == replies:
                    raise StartupError(
                        f"stopped at {row.record.place}: {describe(error)}. Run the same command to resume."
                    ) from None

    async def send_alone(self, row: Row) -> Result:
        """Call it when no other row is open."""
        if result := await self.send(row):
            return result
        await self.check()
        text = "replicas died each time that they were given this row"
        return row.failed(Error(REPLICA_FAILURE, text, row.number))

    async def _post(self, request: Request) -> Any:
        try:
            reply = await self._backend.post(request.url, request.body, object)
        except RequestError as error:
            raise _aborted() if error.code == "aborted" else error from None
        if routes.was_aborted(reply):
            raise _aborted()
        self._replies += 1
        routes.settle(reply)
        return reply


def _aborted() -> RequestError:
    return RequestError("the request was aborted", status=503)


def _error_body(error: RequestError) -> dict[str, Any]:
    detail = {"type": "invalid_request_error", "param": error.param, "code": error.code}
    return {"error": {"message": error_message(error.message), **detail}}
