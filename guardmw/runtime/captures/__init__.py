"""CAPTURE_DIR: replies that went wrong, saved for `guardmw replay`. Nothing here may harm a stream."""
