"""The encoders' lazy imports, checked in a new process."""

import subprocess
import sys

from tests.helpers.tiny_media import save_bert

PROGRAM = """
import sys

import data_prep.video.decoding
import vidsift
from data_prep.encoders.registry import load_text_encoder

assert "jax" not in sys.modules
load_text_encoder(sys.argv[1]).encode_texts(["a"])
assert "torch" not in sys.modules
"""


def test_encoders_import_jax_lazily_and_never_import_pytorch(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, save_bert(tmp_path)], check=True)
