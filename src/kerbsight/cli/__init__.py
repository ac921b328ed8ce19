"""The command line: argument parsing, and text or JSON output."""
