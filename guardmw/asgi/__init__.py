"""The ASGI shell. It gives the core the app's bytes and the time, and does the waiting."""
