"""Tests what `vidsift prepare` infers from feature files, and what it reports about them."""

import h5py
import numpy as np

from core_jax.dataset import Dataset
from vidsift.cli import main


def run_prepare(directory, task, labels_csv):
    """Prepares `labels_csv` with the features in `directory`, and returns the exit status."""
    (directory / "labels.csv").write_text(labels_csv)
    inputs = [f"--split=train={directory}/labels.csv", f"--features={directory}"]
    return main(["prepare", task, *inputs, "--text-encoder=words", f"--out={directory}/data"])


def test_prepare_infers_duration_and_rate_from_timestamps(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", features=np.eye(4), times=[0, 2, 4, 6])
    np.savez(tmp_path / "b.npz", features=np.eye(4)[:2], times=[0, 2])
    np.savez(tmp_path / "c.npz", features=np.eye(4))
    assert run_prepare(tmp_path, "moments", "video,start,end,query\na,1,9,x\nb,0,1,y\nc,0,1,z") == 0
    split = Dataset(tmp_path / "data").split("train")
    assert split.duration_seconds.tolist() == [8, 4]
    assert split.labels[0].windows == ((1, 8),)
    assert "video: 2 videos of 2 to 4 (median 3) rows × 4, 0.5 rows a second" in caplog.text
    assert "c.npz: no times beside the rows" in caplog.text


def test_prepare_lists_example_ids_when_none_match(tmp_path, capsys):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.update(ids=[b"clip_1", b"clip_2"], feat=np.ones((2, 3, 4)))
    assert run_prepare(tmp_path, "qa", "video,question,answer\n1,who,man\n2,who,dog") == 1
    error_output = capsys.readouterr().err
    assert "ids such as: 1, 2\n" in error_output
    assert "all.h5 (with clip_1, clip_2)" in error_output
