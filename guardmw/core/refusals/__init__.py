"""A request that the server refuses: keeping the answer, and finding another request to send."""
