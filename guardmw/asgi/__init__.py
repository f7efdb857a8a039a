"""The ASGI shell. Every `await`, timer and worker of the guard is in this package."""
