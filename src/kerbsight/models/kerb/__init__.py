"""kerb: a light anchor-free detector on a pretrained backbone."""
