"""Encodes a video's frames as unit vectors: decoding, preprocessing and batching around a tower."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from core_jax.errors import UserError
from core_jax.kernels.normalization import normalize_l2
from core_jax.schema import FORMAT_VERSION
from data_prep.encoders.data_parallel import compute_batch_multiplier, make_data_parallel_apply
from data_prep.encoders.hub import (
    fetch_legacy_model,
    fetch_model_type,
    fetch_settings,
    fetch_weights,
    has_different_legacy_weights,
)
from data_prep.encoders.image_preprocessing import crop_center, read_c3d_clips
from data_prep.encoders.image_towers import C3dTower, ClipImageTower, SiglipImageTower, Vgg16Tower
from data_prep.encoders.names import (
    BUILTIN_VIDEO_ENCODER_NAMES,
    C3D_ENCODER_NAME,
    LAST_LEGACY_FORMAT_VERSION,
    PIXEL_ENCODER_NAME,
    VGG16_ENCODER_NAME,
)
from data_prep.encoders.pixels import THUMBNAIL_RESIZE, compute_pixel_features
from data_prep.encoders.registry import is_video_encoder
from data_prep.encoders.settings.image import read_image_settings
from data_prep.encoders.settings.legacy import read_legacy_image_settings
from data_prep.encoders.weights import read_tower_params
from data_prep.features.dynamic_batching import DynamicBatcher
from data_prep.video.decoding import VideoReader

VGG16_REPO_ID = "timm/vgg16.tv_in1k"
CPU_FRAME_BATCH_SIZE = 8
CPU_C3D_BATCH_SIZE = 2  # In clips of 16 frames.
C3D_MEAN_BGR = np.array([90, 98, 102], np.float32)

TowerInputReader = Callable[[VideoReader, Sequence[float]], Iterator[np.ndarray]]


class EncoderPipeline(NamedTuple):
    """The two stages of an encoder, between which inputs are batched.

    Attributes:
        read_inputs: Takes a video and times in seconds, and yields one uint8 input for each time.
        encode_batch: Returns one unnormalized vector for each input of a batch.
        batch_size: The number of inputs in a batch.
    """

    read_inputs: TowerInputReader
    encode_batch: Callable[[np.ndarray], Any]
    batch_size: int


class FrameEncoder:
    """One frozen video encoder. Its weights are loaded when the first video is encoded.

    Args:
        name: `pixels`, `vgg16`, `c3d`, or the Hub name or directory of a CLIP, SigLIP or VGG-16.
        weights_path: The safetensors file of `c3d`. Other encoders ignore it.
        precision: The precision of the matrix products, or `auto`. With `float32`, frames are also
            resized exactly as in the PyTorch original.
        format_version: The format of the dataset whose features this encoder must reproduce.

    Attributes:
        name: The encoder's name.
        precision: The requested precision.
        model_type: `pixels`, `c3d`, `vgg16`, `clip` or `siglip`.
        model_files: All files on which the features depend.
        differs_from_legacy: Whether formats 1 to 3 would compute other features from the model.

    Raises:
        UserError: If `name` is not a video encoder, its weights are missing, or it has a setting
            that is not implemented.
    """

    def __init__(
        self,
        name: str,
        weights_path: str | Path | None,
        precision: str,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        self.name = name
        self.precision = precision
        self.model_type: str | None = name
        self.model_files: list[Path] = []
        self.differs_from_legacy = False
        self._load_lock = threading.Lock()
        self._reader_and_batcher: tuple[TowerInputReader, DynamicBatcher] | None = None
        if name == C3D_ENCODER_NAME:
            self.model_files = [_require_c3d_weights(weights_path)]
        elif name != PIXEL_ENCODER_NAME:
            if not is_video_encoder(name):
                raise UserError(
                    f"{name!r} cannot encode video. Use {', '.join(BUILTIN_VIDEO_ENCODER_NAMES)}, "
                    "or the Hub name or directory of a CLIP, SigLIP or VGG-16 model. Join several "
                    "encoders with +"
                )
            model_name = VGG16_REPO_ID if name == VGG16_ENCODER_NAME else name
            self.model_type = fetch_model_type(model_name)
            self._fetch_image_model(model_name, str(self.model_type), format_version)

    def encode_video(
        self, video: VideoReader, times: Sequence[float]
    ) -> Float[np.ndarray, "times width"]:
        """Returns a float32 unit vector for each time. A vector of zeros remains zero.

        It is thread-safe, and the videos of concurrent calls are batched together.

        Args:
            video: The video to read.
            times: The times of the frames, in ascending seconds.

        Raises:
            UserError: If the weights do not fit the tower, or a feature is not finite.
        """
        with self._load_lock:
            if self._reader_and_batcher is None:
                pipeline = self.build_pipeline()
                batcher = DynamicBatcher(pipeline.encode_batch, pipeline.batch_size)
                self._reader_and_batcher = (pipeline.read_inputs, batcher)
        read_inputs, batcher = self._reader_and_batcher

        def iterate_inputs(has_idle_cores: bool) -> Iterator[np.ndarray]:
            video.use_threads &= has_idle_cores
            yield from tqdm(
                read_inputs(video, times),
                desc=video.path.name,
                total=len(times),
                unit="frame",
                delay=2,
                leave=False,
                disable=None,
            )

        features = batcher(iterate_inputs)
        if not np.isfinite(features).all():
            raise UserError(
                f"{self.name} returns NaN or infinite features: its weights are corrupt"
            )
        return normalize_l2(features)

    def build_pipeline(self) -> EncoderPipeline:
        """Loads the weights, and returns the stages of this encoder."""
        if self.model_type == PIXEL_ENCODER_NAME:
            return EncoderPipeline(
                THUMBNAIL_RESIZE.read_resized_frames, compute_pixel_features, CPU_FRAME_BATCH_SIZE
            )
        # float32 is for comparisons with the PyTorch original, which resizes with Pillow.
        allow_decoder_scaling = self.precision != "float32"
        if self.model_type == C3D_ENCODER_NAME:
            return self._build_c3d_pipeline(allow_decoder_scaling)
        return self._build_image_pipeline(allow_decoder_scaling)

    def _fetch_image_model(self, model_name: str, model_type: str, format_version: int) -> None:
        """Reads and checks the settings of `model_name`, and then fetches its weight files."""
        if format_version <= LAST_LEGACY_FORMAT_VERSION:
            directory, weight_paths = fetch_legacy_model(model_name)
            self._settings = read_legacy_image_settings(directory, model_type)
        else:
            directory = fetch_settings(model_name)
            self._settings = read_image_settings(directory, model_type)
            weight_paths = fetch_weights(model_name)
            has_other_settings = self._settings != read_legacy_image_settings(directory, model_type)
            has_other_weights = has_different_legacy_weights(directory, weight_paths)
            self.differs_from_legacy = has_other_settings or has_other_weights
        self.model_files = sorted([*weight_paths, *directory.glob("*config.json")])

    def _build_c3d_pipeline(self, allow_decoder_scaling: bool) -> EncoderPipeline:
        """Returns the stages of C3D, whose input is BGR minus its mean."""

        def normalize_clips(clips: Any) -> Any:
            return clips[..., ::-1] - C3D_MEAN_BGR

        return EncoderPipeline(
            functools.partial(read_c3d_clips, allow_decoder_scaling=allow_decoder_scaling),
            self._load_data_parallel_tower(C3dTower(), normalize_clips),
            CPU_C3D_BATCH_SIZE * compute_batch_multiplier(),
        )

    def _build_image_pipeline(self, allow_decoder_scaling: bool) -> EncoderPipeline:
        """Returns the stages of CLIP, SigLIP or VGG-16."""
        settings = self._settings
        resize = settings.resize._replace(allow_decoder_scaling=allow_decoder_scaling)
        round_to_even = self.model_type == VGG16_ENCODER_NAME

        def read_images(video: VideoReader, times: Sequence[float]) -> Iterator[np.ndarray]:
            frames = resize.read_resized_frames(video, times)
            return (crop_center(frame, settings.crop_size, round_to_even) for frame in frames)

        def normalize_images(images: Any) -> Any:
            scaled_images = images / np.float32(settings.pixel_divisor)
            centered_images = scaled_images - np.array(settings.mean, np.float32)
            return centered_images / np.array(settings.std, np.float32)

        return EncoderPipeline(
            read_images,
            self._load_data_parallel_tower(settings.tower, normalize_images),
            CPU_FRAME_BATCH_SIZE * compute_batch_multiplier(),
        )

    def _load_data_parallel_tower(
        self,
        tower: C3dTower | Vgg16Tower | ClipImageTower | SiglipImageTower,
        preprocess: Callable[[Any], Any],
    ) -> Callable[..., Any]:
        """Returns `preprocess` and then `tower`, with this encoder's weights, as one function."""
        weight_paths = [path for path in self.model_files if path.suffix != ".json"]
        params = read_tower_params(weight_paths, tower.PARAM_NAME_MAP, self.precision)
        return make_data_parallel_apply(tower, params, weight_paths[0], preprocess)


def _require_c3d_weights(weights_path: str | Path | None) -> Path:
    """Returns `weights_path`, and raises `UserError` if it is not a file."""
    if weights_path is not None and Path(weights_path).is_file():
        return Path(weights_path)
    message = f"{C3D_ENCODER_NAME} needs --encoder-weights, a safetensors file"
    if weights_path:
        message += f"; {weights_path} is not a file"
    raise UserError(message)
