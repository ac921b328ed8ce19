"""Selecting frames from recordings, and pre-labeling them for a labeling tool."""
