"""The routes under /v1."""

from workers.query.routes import changing, looking, pictures, searching

ROUTERS = searching.router, looking.router, pictures.router, changing.router
