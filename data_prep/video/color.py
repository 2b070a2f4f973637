"""Converts HDR frames, and frames with uncommon color matrices, for display.

FFmpeg's scaler either lacks these conversions or is too slow at them.
"""

import functools
import itertools
from fractions import Fraction

import av
import numpy as np
from av.filter import Graph
from av.filter.context import FilterContext
from av.video.reformatter import ColorPrimaries, ColorTrc
from jaxtyping import Float

HDR_TRANSFERS = frozenset({ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67})  # PQ and HLG.
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408: the HDR luminance of SDR's white.
PEAK_NITS = 1000  # HLG's nominal peak, and the typical mastering peak of PQ.
TONE_MAP_KNEE = 0.5  # Light up to this fraction of reference white is unchanged.
SDR_GAMMA = 2.4  # ITU-R BT.1886.
HLG_SYSTEM_GAMMA = 1.2  # ITU-R BT.2100, at 1,000 nits.
HALD_LEVEL = 8  # The lookup table has HALD_LEVEL ** 2 entries for each channel.

# Values of a frame's `colorspace` (ITU-T H.273, table 4). PyAV has no enumeration of them.
_UNSPECIFIED_MATRIX = 2
_YCGCO_MATRIX = 8
_BT2020_MATRIX = 9
SCALER_COLOR_MATRICES = frozenset({0, 1, _UNSPECIFIED_MATRIX, 4, 5, 6, 7, _BT2020_MATRIX})

_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array(  # ITU-R BT.2407, section 2.2.
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_TIME_BASE = Fraction(1)

RgbArray = Float[np.ndarray, "height width 3"]


def convert_color_matrix(frame: av.VideoFrame) -> av.VideoFrame:
    """Returns `frame` with a color matrix that is in `SCALER_COLOR_MATRICES`.

    YCgCo is converted. FFmpeg implements no other matrix outside that set, so for those only the
    tag is replaced, as players do. It becomes BT.2020 if the primaries are BT.2020, and
    "unspecified" otherwise.

    Args:
        frame: A frame whose matrix the scaler does not support. Its tag is modified in place.
    """
    is_ycgco = frame.colorspace == _YCGCO_MATRIX
    is_bt2020 = frame.color_primaries == ColorPrimaries.BT2020
    frame.colorspace = _BT2020_MATRIX if is_bt2020 else _UNSPECIFIED_MATRIX
    if not is_ycgco:
        return frame
    # The `colorspace` filter takes only even sizes.
    even_frame = frame.reformat(frame.width + frame.width % 2, frame.height + frame.height % 2)
    converted = _apply_filter(even_frame, "colorspace", "iall=bt709:ispace=ycgco:all=bt709:fast=1")
    converted.color_trc = frame.color_trc
    converted.color_primaries = frame.color_primaries
    return converted


class ToneMapper:
    """Maps HDR frames to BT.709 SDR with FFmpeg's `haldclut` filter.

    FFmpeg's `scale` filter can do this too, but takes seconds to build its table for each graph.

    Args:
        template: An `rgb48le` frame with the size, transfer and primaries of the frames to map.
    """

    def __init__(self, template: av.VideoFrame) -> None:
        is_bt709 = template.color_primaries == ColorPrimaries.BT709
        table = av.VideoFrame.from_ndarray(
            _build_lookup_table(template.color_trc, is_bt709), format="rgb48le"
        )
        table.pts = 0
        self._timestamps = itertools.count()
        self._graph = _create_graph()
        self._source = self._graph.add_buffer(template, time_base=_TIME_BASE)
        table_source = self._graph.add_buffer(table, time_base=_TIME_BASE)
        lookup = self._graph.add("haldclut", "clut=first")
        self._source.link_to(lookup, 0, 0)
        table_source.link_to(lookup, 0, 1)
        _configure_graph(self._graph, lookup)
        table_source.push(table)
        table_source.push(None)

    def map_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Returns `frame`, which must have the format `rgb48le`, tone-mapped to SDR."""
        frame.pts = next(self._timestamps)
        frame.time_base = _TIME_BASE
        self._source.push(frame)
        return self._graph.vpull()


@functools.cache
def _build_lookup_table(transfer: int, is_bt709: bool) -> np.ndarray:
    """Returns the Hald image that maps an HDR signal with `transfer` to SDR."""
    levels = np.linspace(0, 1, HALD_LEVEL**2)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1).reshape(HALD_LEVEL**3, HALD_LEVEL**3, 3)
    nits = _decode_pq(signal) if transfer == ColorTrc.SMPTE2084 else _decode_hlg(signal)
    if not is_bt709:
        nits = np.maximum(nits @ _BT2020_TO_BT709.T, 0)
    linear = av.VideoFrame.from_ndarray(
        (nits / REFERENCE_WHITE_NITS).astype(np.float32), format="gbrpf32le"
    )
    linear.color_trc = ColorTrc.LINEAR
    options = f"mobius:param={TONE_MAP_KNEE}:peak={PEAK_NITS / REFERENCE_WHITE_NITS}:desat=0"
    compressed = _apply_filter(linear, "tonemap", options).to_ndarray()
    return np.round(compressed.clip(0, 1) ** (1 / SDR_GAMMA) * 65535).astype(np.uint16)


def _decode_pq(signal: RgbArray) -> RgbArray:
    """Returns the displayed nits of a PQ `signal` (ITU-R BT.2100, table 4)."""
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _decode_hlg(signal: RgbArray) -> RgbArray:
    """Returns the displayed nits of an HLG `signal` (ITU-R BT.2100, table 5)."""
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene_light = np.where(signal <= 0.5, signal**2 / 3, highlights)
    luminance = scene_light @ _BT2020_LUMINANCE
    return PEAK_NITS * luminance[..., None] ** (HLG_SYSTEM_GAMMA - 1) * scene_light


def _apply_filter(frame: av.VideoFrame, name: str, options: str) -> av.VideoFrame:
    """Returns `frame` after the FFmpeg filter `name`."""
    graph = _create_graph()
    source = graph.add_buffer(frame, time_base=_TIME_BASE)
    node = graph.add(name, options)
    source.link_to(node)
    _configure_graph(graph, node)
    source.push(frame)
    return graph.vpull()


def _create_graph() -> Graph:
    """Returns an empty, single-threaded filter graph."""
    graph = Graph()
    graph.threads = 1  # The other cores may be decoding other videos.
    return graph


def _configure_graph(graph: Graph, last_node: FilterContext) -> None:
    """Links `last_node` to an output, and prepares `graph` to receive frames."""
    last_node.link_to(graph.add("buffersink"))
    graph.configure()
