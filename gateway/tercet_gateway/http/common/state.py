"""The keys under which a handler finds the gateway, and what the middleware has learned of its request."""

from aiohttp import web

from tercet_gateway.serving.gateway import Gateway
from tercet_gateway.tenants.context import RequestContext

GATEWAY = web.AppKey("gateway", Gateway)
TENANT = web.RequestKey("tenant", str)
REQUEST_ID = web.RequestKey("request_id", str)
"""Only a POST has this and `CONTEXT`."""
CONTEXT = web.RequestKey("context", RequestContext)
