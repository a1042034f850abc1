"""The HTTP APIs. Each parses a body into an `InferenceRequest`, generates, and writes the reply.

`routes.py` lists every route, and a new one goes there. A request passes `middleware.py` and then its handler
in an API's `api.py`. Beside that, `request.py` parses the body, `history.py` reads the conversation,
and `reply.py` writes the output.
"""
