"""The gateway's own answers, in the form of the middleware's refusals."""

from starlette.responses import Response

from idempotency._http.response.problems import Problem, problem_response

_PROBLEMS = {
    "request_invalid": (400, "rejected", "fix_request", "Request can't be forwarded"),
    "upstream_missing": (404, "rejected", "fix_request", "No upstream for this path"),
    "upstream_unavailable": (503, "failed", "retry", "Upstream unavailable"),
    "upstream_broken": (502, "unknown", "check", "No valid answer from the upstream"),
    "upstream_timeout": (504, "unknown", "check", "No answer from the upstream in time"),
}


def problem(code: str, detail: str, *, operation: str | None = None, harmless: bool = False) -> Response:
    """`harmless` marks a request that has no effect, so that losing its answer leaves no doubt."""
    status, outcome, step, title = _PROBLEMS[code]
    response = problem_response(
        code, Problem(status, outcome, "retry" if harmless else step, title, detail), operation=operation
    )
    if outcome != "rejected":
        # Only a record can vouch for the earlier tries, so labelling is left to the middleware.
        del response.headers["idempotency-outcome"]
        response.headers["idempotency-set-outcome"] = outcome
    return response
