"""The routes under /v1."""

from workers.query.routes import changing, looking, searching

ROUTERS = searching.router, looking.router, changing.router
