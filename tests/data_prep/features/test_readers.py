"""Tests the look-up, validation and normalization of precomputed feature files."""

import h5py
import numpy as np
import pytest

from core_jax.errors import UserError
from data_prep.dataset.alignment import align_streams
from data_prep.features.readers import FeatureLocation, find_features, read_stream

ZERO_COLUMNS = ((0, 0), (0, 6))  # Padding to the minimum width that is normalized.
ROWS = np.pad(np.array([[3.0, 4.0], [0.0, 0.0], [-1e30, 0.0]], np.float32), ZERO_COLUMNS)
UNIT_ROWS = np.pad(np.array([[0.6, 0.8], [0, 0], [-1, 0]], np.float16), ZERO_COLUMNS)


def read_features(*location_fields, duration=None):
    return align_streams([read_stream(FeatureLocation(*location_fields))], duration)[0].features


def find_and_read_features(root, video_id):
    return read_features(*find_features(root, [video_id])[video_id])


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(
    ("file_name", "save_features"),
    [
        ("a.npy", lambda path: np.save(path, np.asfortranarray(ROWS.astype(">f8")))),
        ("a.npy", lambda path: np.save(path, ROWS[:, :, None, None])),
        ("a.npz", lambda path: np.savez(path, ROWS)),
        ("a.npz", lambda path: np.savez(path, rgb=ROWS, fps=25, times=np.arange(3))),
        ("a.npz", lambda path: np.savez(path, boxes=np.ones((3, 4)), features=ROWS)),
        ("a.h5", lambda path: save_hdf5(path, clip=ROWS)),
        ("all.hdf5", lambda path: save_hdf5(path, a=ROWS, b=-ROWS)),
        ("all.hdf5", lambda path: save_hdf5(path, **{"v_a/c3d_features": ROWS})),
        ("all.npz", lambda path: np.savez(path, **{"a.mp4": ROWS, "b.mp4": -ROWS})),
    ],
)
def test_read_stream_normalizes_rows_in_every_layout(tmp_path, file_name, save_features):
    save_features(tmp_path / file_name)
    for root in (tmp_path, tmp_path / file_name):
        np.testing.assert_array_equal(find_and_read_features(root, "a"), UNIT_ROWS)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1, 2], [1, np.nan]]), "NaN or infinity in 1 rows, the first at index 1"),
        (np.zeros((0, 4)), "empty"),
        (np.ones((2, 3, 4)), r"shape \(2, 3, 4\)"),
        (np.array([{"a": 1}]), "pickles are not loaded"),
        (np.array([["a"]]), "not numbers"),
    ],
)
def test_read_stream_rejects_an_invalid_array(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UserError, match=f"a.npy: .*{message}"):
        read_features(tmp_path / "a.npy")


@pytest.mark.parametrize("file_name", ["a.npy", "a.npz", "a.h5"])
@pytest.mark.parametrize("content", [b"", b"PK\3\4 truncated", b"\x93NUMPY\1\0"])
def test_read_stream_rejects_a_corrupt_file(tmp_path, file_name, content):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(UserError, match=f"{file_name}: cannot be read"):
        read_features(tmp_path / file_name)


def test_read_stream_rejects_two_candidate_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", rgb=ROWS, flow=ROWS)
    with pytest.raises(UserError, match="cannot tell which"):
        read_features(tmp_path / "a.npz")


def test_find_features_rejects_two_files_for_one_video(tmp_path):
    np.savez(tmp_path / "a.npz", ROWS)
    np.save(tmp_path / "a.npy", ROWS)
    with pytest.raises(UserError, match=r"both .*a\.npy and .*a\.npz"):
        find_features(tmp_path, ["a"])


def test_find_features_ignores_ids_outside_the_root(tmp_path):
    (tmp_path / "features").mkdir()
    np.save(tmp_path / "features" / "s30.npy", ROWS)
    np.save(tmp_path / "outside.npy", ROWS)
    video_ids = ["s30.avi", "../outside", str(tmp_path / "outside")]
    assert list(find_features(tmp_path / "features", video_ids)) == ["s30.avi"]


@pytest.mark.parametrize(
    ("stored_ids", "video_id"),
    [
        (np.array([2, 607]), "00607"),
        (np.array([2.0, 1.0]), "video1"),
        (np.array([b"vid2", b"vid1"]), "1"),
        (np.array(["b", "video7"], h5py.string_dtype()), "7"),
    ],
)
@pytest.mark.parametrize("video_shape", [(4, 8), (2, 2, 8)])
@pytest.mark.parametrize("key", ["feat", "resnet_features"])
def test_find_features_reads_an_array_of_ids(tmp_path, stored_ids, video_id, video_shape, key):
    rows = np.vstack([ROWS, 2 * np.eye(8)[1]])
    videos = np.stack([-rows, rows]).reshape(2, *video_shape)
    save_hdf5(tmp_path / "val.h5", ids=stored_ids, **{key: videos})
    expected = np.vstack([UNIT_ROWS, np.eye(8)[1]])
    np.testing.assert_array_equal(find_and_read_features(tmp_path, video_id), expected)


def test_find_features_accepts_equal_features_in_two_splits(tmp_path):
    save_hdf5(tmp_path / "train.h5", ids=[1], feat=ROWS[None])
    save_hdf5(tmp_path / "val.h5", ids=[1], feat=ROWS[None])
    assert find_features(tmp_path, ["1"])["1"].path.name == "train.h5"


def test_find_features_rejects_different_features_in_two_splits(tmp_path):
    save_hdf5(tmp_path / "train.h5", ids=[1], feat=ROWS[None])
    save_hdf5(tmp_path / "val.h5", ids=[1], feat=-ROWS[None])
    with pytest.raises(UserError, match=r"both .*train.h5, feat\[0\] and"):
        find_features(tmp_path, ["1"])


def test_find_features_rejects_more_ids_than_videos(tmp_path):
    save_hdf5(tmp_path / "val.h5", ids=[1, 2], feat=ROWS[None])
    with pytest.raises(UserError, match=r"2 ids do not match `feat` of shape \(1, 3, 8\)"):
        find_features(tmp_path, ["1"])


def test_find_features_prefers_an_exact_id_to_an_alias(tmp_path):
    for name in ("1", "vid1", "video2", "vid3"):
        np.save(tmp_path / name, ROWS)
    locations = find_features(tmp_path, ["1", "2", "3", "vid3"])
    stems = {video_id: location.path.stem for video_id, location in locations.items()}
    assert stems == {"1": "1", "2": "video2", "vid3": "vid3"}


def test_find_features_reads_the_layout_of_next_gqa(tmp_path):
    video_ids = np.array(["2", "1"], h5py.string_dtype())
    save_hdf5(tmp_path / "CLIPL_I_val.h5", vid=video_ids, CLIPL_I=np.stack([-ROWS, ROWS]))
    np.testing.assert_array_equal(find_and_read_features(tmp_path, "1"), UNIT_ROWS)


@pytest.mark.parametrize(
    ("timestamps", "duration", "expected_indices"),
    [
        ({"times": [0, 2, 4, 6]}, 7.5, [0, 1, 2, 3]),
        ({"timestamps_ms": [500, 1500, 2500, 3500]}, 6, [0, 1, 2, 3, 3, 3]),
        ({"timestamps": [0, 1, 2, 7]}, None, [0, 1, 2, 2, 2, 3, 3, 3]),
        ({"times": [[2, 3], [3, 4], [4, 5], [5, 6]]}, None, [0, 0, 0, 1, 2, 3]),
    ],
)
def test_timestamps_determine_the_aligned_rows(tmp_path, timestamps, duration, expected_indices):
    np.savez(tmp_path / "a.npz", rgb=np.eye(4), **timestamps)
    features = read_features(tmp_path / "a.npz", duration=duration)
    assert features.argmax(axis=1).tolist() == expected_indices


@pytest.mark.parametrize(
    ("times", "message"),
    [([0, 1], "beside 3 rows"), ([0, 2, 1], "in order"), ([0, 0.1, 0.2], "end at 0.3, and")],
)
def test_inconsistent_timestamps_are_rejected(tmp_path, times, message):
    np.savez(tmp_path / "a.npz", features=ROWS, times=times)
    with pytest.raises(UserError, match=message):
        read_features(tmp_path / "a.npz", duration=3)


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 1, 1)])
def test_read_stream_reads_one_value_for_each_timestamp(tmp_path, shape):
    np.savez(tmp_path / "a.npz", features=np.reshape([1, 5, 9], shape), times=[0, 1, 2])
    assert read_features(tmp_path / "a.npz").tolist() == [[1], [5], [9]]


def test_read_stream_rejects_unscaled_values_beyond_float16(tmp_path):
    np.save(tmp_path / "a.npy", [[1e5], [1]])
    with pytest.raises(UserError, match="100000 exceeds 65504"):
        read_features(tmp_path / "a.npy")
