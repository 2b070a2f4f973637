"""Declares vidsift's packages and dependencies."""

from setuptools import find_packages, setup

PACKAGES = ["core_jax", "data_prep", "morp_jax", "vidsift", "vqa_jax"]

FEATURE_EXTRAS = {
    "questions": ["spacy>=3.8"],
    "wandb": ["wandb>=0.33"],
    "wups": ["nltk>=3.10"],
    "label": ["openai>=3.77"],
    "serve": ["starlette>=1.11", "uvicorn>=0.59"],
    # For YouTube, yt-dlp needs its challenge scripts and the Deno runtime.
    "harvest": ["yt-dlp[default,deno]>=2026.12"],
}
ALL_FEATURE_REQUIREMENTS = [
    requirement for requirements in FEATURE_EXTRAS.values() for requirement in requirements
]
DOCS_REQUIREMENTS = [
    "latex2mathml>=3.81",
    "mkdocs>=1.6",
    "mkdocstrings-python>=2.0",
    "pygments>=2.21",
]

setup(
    name="vidsift",
    version="0.7.0",
    description="Video question answering and moment retrieval from noisy labels, in JAX",
    license="Apache-2.0",
    python_requires=">=3.14",
    packages=[
        *find_packages(include=[*PACKAGES, *(f"{name}.*" for name in PACKAGES)]),
        "vidsift.configs",
        "vidsift.configs.sweeps",
    ],
    package_dir={"vidsift.configs": "configs"},
    package_data={"": ["*.html", "*.css", "*.txt", "py.typed"], "vidsift.serve": ["static/*"]},
    install_requires=[
        "array_record>=0.10",
        "av>=19.2",
        "etils[epath]>=1.15",
        "filelock>=4.8",
        "flax>=0.12",
        "h5py>=3.16",
        "huggingface_hub>=2.9",
        "importlib_resources>=7.1",  # TFDS imports it without declaring it.
        "jax>=0.12",
        "jaxtyping>=0.3",
        "jinja2>=3.1",
        "matplotlib>=3.11",
        "ml_collections>=1.1",
        "numpy>=2.6",
        "optax>=0.2",
        "orbax-checkpoint>=0.12",
        "pillow>=13.1",
        "pyarrow>=27",
        "pydantic>=2.14",
        "regex>=2027.1",
        "safetensors>=0.8",
        "sentencepiece>=0.2",
        "tensorboard>=2.22",
        "tensorflow-datasets>=4.9.10",
        "tqdm>=4.70",
        "transformers>=5.27",
    ],
    extras_require={
        **FEATURE_EXTRAS,
        "all": ALL_FEATURE_REQUIREMENTS,
        "docs": DOCS_REQUIREMENTS,
        "cuda": ["jax[cuda13]"],
        # For drivers older than 580. cuDNN 9.11 dropped the GPUs that are older than the T4.
        "cuda12": ["jax[cuda12]", "nvidia-cudnn-cu12<9.11; sys_platform == 'linux'"],
        "tpu": ["jax[tpu]"],
        "dev": [
            *ALL_FEATURE_REQUIREMENTS,
            *DOCS_REQUIREMENTS,
            "hypothesis>=6.179",
            "import-linter>=2.18",
            "ipykernel>=7.4",
            "mypy>=2.5",
            "nbclient>=0.11",
            "playwright>=1.66",  # Drives the system's Chromium instead of downloading one.
            "pytest>=9.2",
            "pytest-xdist>=3.9",
            "ruff>=0.17",
            "torch>=2.16",
        ],
    },
    entry_points={"console_scripts": ["vidsift = vidsift.cli:main"]},
)
