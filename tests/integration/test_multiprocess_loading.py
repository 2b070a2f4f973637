"""Tests that two processes of one job on this machine divide the reading of a dataset.

The processes connect over loopback. Each one runs this file as a script.
"""

import dataclasses
import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

from core_jax.data.clip_features import ClipLoader, map_videos
from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Dataset
from core_jax.distributed import multihost
from core_jax.distributed.initialization import initialize_distributed, sync_hosts
from core_jax.mesh import Devices


def load_training_split(dataset_path):
    """Returns the data that this process loads, and the videos that it reads to get them."""
    split = Dataset(dataset_path).split("train")
    preprocessor = Preprocessor.fit(split, 4, True)
    read_indices = []

    def read_frames(video_index):
        read_indices.append(int(video_index))
        return split.frames(video_index)

    recording_split = dataclasses.replace(split, frames=read_frames)
    sums = map_videos(recording_split, lambda index, frames, labels: float(frames.sum(dtype=float)))
    mapped_indices = sorted(read_indices)
    read_indices.clear()

    loader = ClipLoader(recording_split, preprocessor, Devices(), 0, use_disk_cache=True)
    loader.read_clips(list(multihost.get_local_shard(len(split.video_ids))))
    sync_hosts("first epoch")
    clips = loader.read_clips(range(len(split.video_ids)))
    data = {
        "sums": [[label_indices.tolist(), total] for label_indices, total in sums],
        "clips": clips.tolist(),
        "tokens": split.load_token_embeddings().to_padded().tolist(),
    }
    return {"data": data, "mapped_indices": mapped_indices, "loaded_indices": read_indices}


def prepare_dataset_with_tokens(source_path, directory):
    """Prepares the dataset again, with 1 to 3 random token embeddings for each label."""
    from tests.helpers.tiny_runs import prepare_modified_dataset  # The script cannot import it.

    rng = np.random.default_rng(0)
    texts_directory = directory / "texts"
    texts_directory.mkdir()
    qids = itertools.count()

    def write_token_embeddings(row):
        qid = next(qids)
        np.save(texts_directory / str(qid), rng.random((1 + qid % 3, 5)))
        return {"qid": qid}

    flags = [f"--text-features={texts_directory}", "--text-encoder=files"]
    return prepare_modified_dataset(source_path, directory, write_token_embeddings, *flags)


def test_processes_on_one_node_each_read_one_shard(datasets, tmp_path):
    dataset_path = prepare_dataset_with_tokens(datasets["qa"], tmp_path)
    cache_directory = tmp_path / "cache"
    cache_directory.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        coordinator = f"127.0.0.1:{server.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "TMPDIR": str(cache_directory)}
    processes = []
    for rank in range(2):
        arguments = [coordinator, str(rank), dataset_path, tmp_path / f"{rank}.json"]
        processes.append(subprocess.Popen([sys.executable, __file__, *arguments], env=environment))
    try:
        assert [process.wait(timeout=200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    expected_data = load_training_split(dataset_path)["data"]
    for rank, shard in enumerate([range(12), range(12, 24)]):
        result = json.loads((tmp_path / f"{rank}.json").read_text())
        assert result["data"] == expected_data
        assert result["mapped_indices"] == list(shard)
        assert result["loaded_indices"] == list(shard)
    assert not list(cache_directory.glob("vidsift*"))


def run_worker(coordinator, rank, dataset_path, output_path):
    initialize_distributed(coordinator, 2, int(rank))
    multihost.ALL_GATHER_CHUNK_BYTES = 100  # Each gather then needs several chunks.
    Path(output_path).write_text(json.dumps(load_training_split(dataset_path)))


if __name__ == "__main__":
    run_worker(*sys.argv[1:])
