"""`guardmw serve`: the guard around a reverse proxy, and the processes around both."""
