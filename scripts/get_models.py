"""Downloads the pretrained encoders (1.4 GB) that the tests compare with PyTorch."""

from data_prep.encoders.hub import fetch_model_directory
from data_prep.encoders.names import DEFAULT_TEXT_ENCODER, DEFAULT_VIDEO_ENCODER
from data_prep.encoders.video import VGG16_REPO_ID

if __name__ == "__main__":
    for repo_id in (DEFAULT_TEXT_ENCODER, DEFAULT_VIDEO_ENCODER, VGG16_REPO_ID):
        print(f"{repo_id}: {fetch_model_directory(repo_id)}")
