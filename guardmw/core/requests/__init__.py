"""A request on its way to the app: whether it may go, and in what form."""
