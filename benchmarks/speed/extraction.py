"""Times SigLIP from a video file to features, in vidsift and in transformers on PyTorch.

    python -m benchmarks.speed.extraction [--frames N]

Both implementations decode the same frames of the same file. Loading and compilation are not timed.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from benchmarks.common.sample_video import write_sample_video
from benchmarks.common.timing import measure_seconds
from benchmarks.torch_baselines.precision import select_torch_precisions
from data_prep.encoders.data_parallel import compute_batch_multiplier
from data_prep.encoders.hub import fetch_model_directory
from data_prep.encoders.names import DEFAULT_FPS, DEFAULT_VIDEO_ENCODER
from data_prep.encoders.video import CPU_FRAME_BATCH_SIZE
from data_prep.extraction import Extractor
from data_prep.video.decoding import read_video_frames

DEFAULT_FRAME_COUNT = 48
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

EncodeFunction = Callable[[Path, int], object]  # Takes a video and its number of sampled frames.


def load_torch_encoder(dtype: torch.dtype) -> EncodeFunction:
    """Returns a function that encodes a video with transformers' SigLIP in `dtype`."""
    model_directory = fetch_model_directory(DEFAULT_VIDEO_ENCODER)
    model = transformers.SiglipModel.from_pretrained(model_directory, dtype=dtype).vision_model
    model = model.to(TORCH_DEVICE).eval()
    processor = transformers.SiglipImageProcessorPil.from_pretrained(model_directory)
    batch_size = CPU_FRAME_BATCH_SIZE * compute_batch_multiplier()

    @torch.inference_mode()
    def encode_video(path: Path, frame_count: int) -> object:
        times = [(index + 0.5) / DEFAULT_FPS for index in range(frame_count)]
        frames = list(read_video_frames(path, times))
        pixels = processor(frames, return_tensors="pt").pixel_values.to(TORCH_DEVICE, dtype)
        return torch.cat([model(batch).pooler_output for batch in pixels.split(batch_size)]).cpu()

    return encode_video


def measure_frame_rates(frame_count: int = DEFAULT_FRAME_COUNT) -> dict[str, float]:
    """Returns each implementation's frames per second on a video of `frame_count` samples."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        warm_up_seconds = CPU_FRAME_BATCH_SIZE / DEFAULT_FPS
        warm_up_path = write_sample_video(directory / "warm_up.mp4", warm_up_seconds)
        timed_path = write_sample_video(directory / "timed.mp4", frame_count / DEFAULT_FPS)

        def measure_frame_rate(encode_video: EncodeFunction) -> float:
            encode_video(warm_up_path, CPU_FRAME_BATCH_SIZE)
            return frame_count / measure_seconds(encode_video, timed_path, frame_count)

        extractor = Extractor(DEFAULT_VIDEO_ENCODER, cache=directory / "cache")
        frame_rates = {"vidsift": measure_frame_rate(lambda path, _: extractor(path))}
        for precision in select_torch_precisions(TORCH_DEVICE):
            dtype = getattr(torch, precision)
            frame_rates[f"pytorch_{precision}"] = measure_frame_rate(load_torch_encoder(dtype))
        return frame_rates


def main() -> None:
    """Prints each implementation's frame rate."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=DEFAULT_FRAME_COUNT, help="frames to encode")
    args = parser.parse_args()
    if args.frames == CPU_FRAME_BATCH_SIZE:
        parser.error(f"--frames {args.frames} equals the warm-up video, which would be a cache hit")
    for name, frame_rate in measure_frame_rates(args.frames).items():
        print(f"{name:18}{frame_rate:6.1f} frames/s")


if __name__ == "__main__":
    main()
