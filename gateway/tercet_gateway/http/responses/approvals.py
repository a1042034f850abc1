"""Decides from a history's approval items which MCP calls run now.

Nothing is stored, so the history alone says whether an approved call has already run.
"""

from collections import defaultdict
from typing import NamedTuple

from tercet_gateway.http.common.body import LenientModel
from tercet_gateway.http.responses.tool_definitions import ToolId
from tercet_gateway.types.errors import invalid, quoted


class ApprovalRequest(LenientModel):
    """An `mcp_approval_request` item: a call that the model wrote, and that waits for the client's answer."""

    id: str
    server_label: str
    name: str
    arguments: str

    @property
    def tool(self) -> ToolId:
        return ToolId("mcp", self.name, self.server_label)


class ApprovalResponse(LenientModel):
    """An `mcp_approval_response` item: the client's answer."""

    approval_request_id: str
    approve: bool
    reason: str = ""


class ApprovalOutcome(NamedTuple):
    """A requested call that has no `mcp_call` item."""

    request: ApprovalRequest
    position: int
    """The index of the input item at which the model is told of it."""
    result: str | None
    """What the model is told. None: the call is to run now."""


class ApprovalLog:
    """Collects a history's requests, answers and MCP calls, each with the index of its item."""

    def __init__(self) -> None:
        self._requests: dict[str, tuple[int, ApprovalRequest]] = {}
        self._responses: dict[str, tuple[int, ApprovalResponse]] = {}
        self._ran: set[str] = set()
        self._unlinked_calls: dict[tuple[ToolId, str], list[int]] = defaultdict(list)
        self._last_reply = -1

    def add_request(self, index: int, request: ApprovalRequest) -> None:
        if self._requests.setdefault(request.id, (index, request))[1] != request:
            message = f"two different approval requests have the id {quoted(request.id)}"
            raise invalid(message, f"input[{index}].id")

    def add_response(self, index: int, response: ApprovalResponse) -> None:
        request_id = response.approval_request_id
        if self._responses.setdefault(request_id, (index, response))[1].approve != response.approve:
            message = f"the approval request {quoted(request_id)} is both approved and denied"
            raise invalid(message, f"input[{index}].approve")

    def add_call(self, index: int, tool: ToolId, arguments: str, request_id: str | None) -> None:
        if request_id is None:
            self._unlinked_calls[tool, arguments].append(index)
        else:
            self._ran.add(request_id)

    def add_reply(self, index: int) -> None:
        """Notes an item that precedes a turn's calls. Answers before it came in an earlier request."""
        self._last_reply = index

    def outcomes(self) -> list[ApprovalOutcome]:
        """Returns them in the order of the requests. Raises RequestError for an answer with no request."""
        for request_id, (index, _) in self._responses.items():
            if not (request_id in self._requests or request_id in self._ran or index < self._last_reply):
                message = f"input has no mcp_approval_request with the id {quoted(request_id)}"
                param = f"input[{index}].approval_request_id"
                raise invalid(f"{message}; nothing is stored, so send that item too", param)
        open_requests = (it for request_id, it in self._requests.items() if request_id not in self._ran)
        return [outcome for it in open_requests if (outcome := self._outcome(*it))]

    def _outcome(self, index: int, request: ApprovalRequest) -> ApprovalOutcome | None:
        if request.id not in self._responses:
            return ApprovalOutcome(request, index, "the call did not run: the user has not approved it")
        answered, response = self._responses[request.id]
        index = max(index, answered)  # An answer that stands before its request was still sent after it.
        if not response.approve:
            reason = response.reason and f": {response.reason}"
            return ApprovalOutcome(request, index, f"the call did not run, as the user denied it{reason}")
        # Some clients send back only the fields or the items that they know.
        if (calls := self._unlinked_calls[request.tool, request.arguments]) and calls[-1] > index:
            return None
        spent = index < self._last_reply
        return ApprovalOutcome(request, index, "[the result was not kept]" if spent else None)
