"""Input size limits. docs/data.md lists the same values."""

MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 500 * 10**6
MAX_IMAGE_LABEL_BYTES = 10 * 10**6
"""The limit for a per-image label file, and for a settings file."""
MAX_DATASET_LABEL_BYTES = 2 * 10**9
MAX_BOXES_PER_IMAGE = 10_000
MAX_NESTING_DEPTH = 100
MAX_YAML_ALIASES = 16
MAX_FILE_COUNT = 2_000_000
