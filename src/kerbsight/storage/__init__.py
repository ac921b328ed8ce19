"""Stored formats: run directories, model metadata and their migrations."""
