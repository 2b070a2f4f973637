"""Runs `vidsift prepare` as each host of a two-host job, one after the other."""

from unittest import mock

import jax
import numpy as np

from core_jax.dataset import Dataset
from data_prep.encoders.video import FrameEncoder
from vidsift.cli import main
from vidsift.commands import prepare
from vidsift.demo.synthetic_videos import render_video, sample_scene

VIDEO_IDS = ["a", "b", "c", "d", "e"]
ARGUMENTS = (
    "prepare qa --split=train=qa.csv --videos=videos --encoder=pixels --cache=cache --out=data"
)
# The second of two Slurm tasks on a node with four GPUs.
SECOND_TASK_ENVIRONMENT = {
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
}


def write_inputs(directory):
    rng = np.random.default_rng(0)
    (directory / "videos").mkdir()
    lines = ["video,question,answer"]
    for video_id in VIDEO_IDS:
        render_video(sample_scene(rng), directory / "videos" / f"{video_id}.mp4", rng)
        lines.append(f"{video_id},why,no")
    (directory / "qa.csv").write_text("\n".join(lines))


def test_prepare_shards_encoding_over_hosts_and_builds_on_host_0(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    encoded_ids = []
    encode_video = FrameEncoder.encode_video

    def record_and_encode(encoder, video, times):
        encoded_ids.append(video.path.stem)
        return encode_video(encoder, video, times)

    monkeypatch.setattr(FrameEncoder, "encode_video", record_and_encode)

    update_config = mock.Mock()
    with monkeypatch.context() as patch:
        for name, value in SECOND_TASK_ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setattr(prepare, "may_have_accelerators", lambda: True)
        patch.setattr(jax.config, "update", update_config)
        assert main(ARGUMENTS.split()) == 0
    update_config.assert_called_once_with("jax_cuda_visible_devices", "2,3")
    assert sorted(encoded_ids) == ["b", "d"]
    assert not (tmp_path / "data").exists()

    encoded_ids.clear()
    assert main([*ARGUMENTS.split(), "--hosts=2", "--host=0"]) == 0
    assert sorted(encoded_ids) == ["a", "c", "e"]
    assert Dataset(tmp_path / "data").split("train").video_ids == VIDEO_IDS
