"""Small videos and random checkpoints, for the tests of decoding, encoding and search."""

import json
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache

LETTERS = "abcdefghijklmnopqrstuvwxyz"
TINY_TRANSFORMER_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
AUDIO_SAMPLE_RATE = 48_000
MAX_CORRUPTED_BYTES = 64


def write_video(
    path,
    times,
    fps,
    render_frame,
    codec="libx264",
    pixel_format="yuv420p",
    configure_stream=None,
    audio_interval=None,
    **container_options,
):
    """Writes a video file, and returns `path`.

    Args:
        path: The output file, whose suffix selects the container format.
        times: The presentation time of each frame, in seconds.
        fps: The nominal frame rate. Timestamps are rounded to its frames.
        render_frame: Returns the RGB array for a time.
        codec: The video codec.
        pixel_format: The stored pixel format. A GIF is always grayscale.
        configure_stream: Called with the video stream before any frame is encoded.
        audio_interval: The (start, end) in seconds of a silent audio stream, if there is one.
        **container_options: FFmpeg's options for the muxer.
    """
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, rate=fps)
        stream.cctx.height, stream.cctx.width = render_frame(times[0]).shape[:2]
        stream.cctx.pix_fmt = "gray" if codec == "gif" else pixel_format
        stream.cctx.gop_size = 12
        if configure_stream:
            configure_stream(stream)
        audio_packets = _encode_silence(container, *audio_interval) if audio_interval else []
        for time in times:
            while audio_packets and audio_packets[0].pts * audio_packets[0].time_base < time:
                container.mux(audio_packets.pop(0))
            frame = av.VideoFrame.from_ndarray(render_frame(time), format="rgb24")
            frame.pts = round(time * fps)
            frame.time_base = Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        container.mux(audio_packets)
    return path


def _encode_silence(container, start_seconds, end_seconds):
    """Adds an audio stream to `container`, and returns its packets of silence."""
    stream = container.add_stream("mp2", rate=AUDIO_SAMPLE_RATE, layout="mono")
    samples = np.zeros((1, round((end_seconds - start_seconds) * AUDIO_SAMPLE_RATE)), np.int16)
    frame = av.AudioFrame.from_ndarray(samples, format="s16", layout="mono")
    frame.sample_rate = AUDIO_SAMPLE_RATE
    frame.pts = round(start_seconds * AUDIO_SAMPLE_RATE)
    frame.time_base = Fraction(1, AUDIO_SAMPLE_RATE)
    return stream.encode(frame) + stream.encode()


def write_scrolling_video(path):
    """Writes one second of scrolling random blocks, of 130 x 90 pixels at 25 fps, to `path`."""
    blocks = np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype=np.uint8)
    texture = blocks.repeat(10, axis=0).repeat(10, axis=1)
    times = np.arange(25) / 25
    return write_video(path, times, 25, lambda time: np.roll(texture, int(75 * time), axis=1))


def run_ffmpeg(*arguments):
    """Runs the `ffmpeg` command with `arguments`, and returns the last one, the output path."""
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True)
    return arguments[-1]


def corrupt_video_packet(path, packet_index):
    """Overwrites the first bytes of video packet `packet_index` in `path`, and returns that."""
    with av.open(str(path)) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
    packet = packets[packet_index]
    content = path.read_bytes()
    offset = content.index(bytes(packet), packet.pos)
    byte_count = min(packet.size, MAX_CORRUPTED_BYTES)
    path.write_bytes(content[:offset] + b"\xff" * byte_count + content[offset + byte_count :])
    return path


def require_pretrained_model(name):
    """Returns `name`, or skips the test if that model is not in the Hugging Face cache."""
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"needs {name}: make resources")
    return name


def perturb_parameters(model, seed=0):
    """Adds Gaussian noise from `seed` to every parameter of the PyTorch `model`, and returns it.

    A new model has zero biases and unit scales, which would hide a loader that confuses them.
    """
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def save_contrastive_model(directory, model_type, seed=0):
    """Saves a random model for texts of up to 16 letters and images of 32 x 32 pixels.

    Args:
        directory: Receives the model, its tokenizer and its image processor.
        model_type: `clip` or `siglip`.
        seed: The seed of the weights.

    Returns:
        The PyTorch model.
    """
    import torch
    import transformers

    torch.manual_seed(seed)
    word_final_letters = [f"{letter}</w>" for letter in LETTERS]
    tokens = [*LETTERS, *word_final_letters, "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: index for index, token in enumerate(tokens)})
    tower_configs = {
        "text_config": {
            **TINY_TRANSFORMER_CONFIG,
            "bos_token_id": 52,
            "eos_token_id": 53,
            "pad_token_id": 53,
            "vocab_size": 54,
            "max_position_embeddings": 18,
        },
        "vision_config": {
            **TINY_TRANSFORMER_CONFIG,
            "image_size": 32,
            "patch_size": 8 if model_type == "clip" else 6,
        },
    }
    if model_type == "clip":
        model = transformers.CLIPModel(transformers.CLIPConfig(**tower_configs, projection_dim=12))
        processor = transformers.CLIPImageProcessorPil(size=32, crop_size=32)
    else:
        model = transformers.SiglipModel(transformers.SiglipConfig(**tower_configs))
        processor = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    perturb_parameters(model, seed).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model


def save_bert(directory, architecture="BertModel"):
    """Saves a random model of the transformers class `architecture`, whose tokens are letters.

    It returns `directory` as a string, which is the encoder's name.
    """
    import torch
    import transformers

    torch.manual_seed(0)
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]
    tokenizer = transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})
    tokenizer.save_pretrained(directory)
    model_class = getattr(transformers, architecture)
    config = model_class.config_class(
        **TINY_TRANSFORMER_CONFIG, vocab_size=31, max_position_embeddings=26, pad_token_id=1
    )
    perturb_parameters(model_class(config)).save_pretrained(directory)
    return str(directory)


def save_json(path, value):
    """Writes `value` to `path` as JSON, and creates the parent directory if it is missing."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))
