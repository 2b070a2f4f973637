"""The sweep for the YouTube Highlights table in docs/results/moments.md."""

from vidsift.sweep import Row, Sweep

SEEDS = (0, 1, 2)


def get_sweep(data: str) -> Sweep:
    """Returns the sweep on the datasets `youtube` and `youtube_silent` in the directory `data`."""
    dataset = f"{data}/youtube"
    rows = [
        Row("span", "moments", dataset),
        Row("span, no sound", "moments", f"{data}/youtube_silent"),
        Row("span, no video", "moments", dataset, {"visual": False}),
        Row("detr", "moments:detr", dataset),
    ]
    return Sweep("YouTube Highlights", rows, SEEDS)
