"""Where work runs that must not run on the event loop: threads and child processes."""
