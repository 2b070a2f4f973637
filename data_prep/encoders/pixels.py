"""`pixels`, an encoder without weights for simple scenes, such as shapes on a plain background."""

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from data_prep.encoders.image_preprocessing import ResizeTransform

THUMBNAIL_SIZE = 8
THUMBNAIL_RESIZE = ResizeTransform((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX)


def compute_pixel_features(
    thumbnails: UInt8[np.ndarray, "batch 8 8 3"],
) -> Float[np.ndarray, "batch 196"]:
    """Returns 196 features for each of `thumbnails`, whose pixels are scaled to the range 0 to 1.

    The background color is the median pixel. The features are:

    - 192 differences between a pixel's channel and the background. Raw pixels would consist mostly
      of the background, so all vectors would be nearly parallel.
    - 3 channels of (background - 0.5) / 4.
    - The constant 0.25. After L2 normalization, it gives an empty frame a direction, and
      distinguishes a shape of low contrast from one of high contrast.
    """
    pixels = thumbnails.reshape(len(thumbnails), -1, 3).astype(np.float32) / 255
    background = np.median(pixels, axis=1)
    foreground = (pixels - background[:, None]).reshape(len(pixels), -1)
    constant = np.full_like(background[:, :1], 0.25)
    return np.hstack([foreground, (background - 0.5) / 4, constant])
