"""Bytes on the wire, in no one dialect: JSON, headers, compression and frames."""
