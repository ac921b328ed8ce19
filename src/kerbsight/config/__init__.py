"""The settings schema, its loader and the named presets."""
