"""The routes for whoever operates the server."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from sdrt.server import replies, schema
from sdrt.server.pool import FAILED
from sdrt.server.refusal import RefusalError, answer
from sdrt.server.service import Service


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["status"])

    @routes.get("/health", **schema.route(replies.Status, is_public=True))
    async def health() -> Response:
        """503 if the server should be restarted, because no worker's device works."""
        if service.pool.has_failed:
            raise RefusalError(503, FAILED)
        return answer({"status": "alive"})

    @routes.get("/ready", **schema.route(replies.Status, is_public=True))
    async def ready() -> Response:
        """503 unless a worker has loaded and warmed up its model, and jobs are taken."""
        if service.queue.refusal or "ready" not in service.pool.states:
            raise RefusalError(503, service.queue.refusal or "the model is being loaded and warmed up")
        return answer({"status": "ready"})

    @routes.get("/metrics", **schema.route(media=["text/plain"]))
    async def metrics() -> Response:
        """In Prometheus's text format."""
        content = service.monitor.metrics(service.queue.jobs(), service.pool, service.kept.nbytes)
        return Response(content, media_type=CONTENT_TYPE_LATEST)

    return routes
