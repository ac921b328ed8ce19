"""Errors, file and media I/O, parsing, progress reporting and concurrency."""
