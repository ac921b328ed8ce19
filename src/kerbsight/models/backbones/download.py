"""Pretrained backbones from the Hugging Face hub."""

import logging

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from kerbsight.utils.errors import KerbsightError

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
MAX_TIMEOUT_SECONDS = 3600


def download_weights(repository: str) -> str:
    """Return the path of the repository's weights. A cached file causes no network call."""
    try:
        path = try_to_load_from_cache(repository, WEIGHTS_FILE)
        if isinstance(path, str):
            return path
        logger.info(f"Downloading the pretrained backbone {repository}")
        # The environment's value overrides any argument, and a huge one overflows the socket timeout.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
        return hf_hub_download(repository, WEIGHTS_FILE)
    except Exception as error:  # the hub, its HTTP client and the disk share no narrower base class
        raise KerbsightError(
            f"could not download the pretrained backbone '{repository}' from huggingface.co "
            f"({type(error).__name__}: {' '.join(str(error).split())}). "
            "To train without it, add `settings` model.pretrained=false"
        ) from error
