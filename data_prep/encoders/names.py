"""The names of the encoders, and the defaults. It does not import JAX.

An encoder's name is one of the built-in names below, a model's name on the Hugging Face Hub, or the
path of a model's directory. Several video encoders can be joined with `+`, as in `vgg16+c3d`.
"""

DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_VIDEO_ENCODER = "google/siglip-base-patch16-224"
DEFAULT_FPS = 2.0

PIXEL_ENCODER_NAME = "pixels"
VGG16_ENCODER_NAME = "vgg16"
C3D_ENCODER_NAME = "c3d"
BUILTIN_VIDEO_ENCODER_NAMES = (PIXEL_ENCODER_NAME, VGG16_ENCODER_NAME, C3D_ENCODER_NAME)
# The model types that have an image tower and a text tower with a common embedding space.
CONTRASTIVE_MODEL_TYPES = ("clip", "siglip")

# Datasets of up to this format were prepared with the settings of `settings.legacy`.
LAST_LEGACY_FORMAT_VERSION = 3
