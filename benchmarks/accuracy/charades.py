"""The sweeps on the Charades slice that docs/results/ reports.

    vidsift sweep --config=benchmarks/accuracy/charades.py:SWEEP --data DATA --workdir=DIRECTORY

SWEEP is a key of `builders` in `get_sweep`. DATA is the parent directory of the datasets that
docs/results/index.md prepares, and is the `data` parameter of every function here.
"""

from vidsift.configs.sweeps._common import make_module_overrides

from core_jax.errors import UserError
from morp_jax.methods.window_updates import CONTRAST_FUNCTIONS
from vidsift.sweep import Row, Sweep

SEEDS = (0, 1, 2)
SHARED_METHODS = ("mean_teacher", "co_teaching", "elr")
QA_METRICS = ("yes_no", "others", "mean")


def get_sweep(data: str, options: str) -> Sweep:
    """Returns the sweep named `options` (the text after the colon) on the datasets in `data`."""
    builders = {
        "models": build_moment_models_sweep,
        "noise": build_moment_noise_sweep,
        "clean": build_clean_labels_sweep,
        "qa_noise": build_qa_noise_sweep,
        "papers": build_paper_models_sweep,
        "described": build_described_sweep,
        "cosine": build_cosine_sweep,
        "precision_moments": build_moment_precision_sweep,
        "precision_qa": build_qa_precision_sweep,
    }
    if options not in builders:
        raise UserError(
            f"unknown sweep {options!r}: choose one of {', '.join(builders)} after the colon"
        )
    return builders[options](data)


def build_moment_models_sweep(data: str) -> Sweep:
    """Returns the comparison of all moment models on human labels, with CLIP L/14's text."""
    dataset = f"{data}/moments_clip"
    rows = [Row(model, f"moments:{model}", dataset) for model in ("span", "detr", "simbase")]
    for model in ("moment_detr", "qd_detr", "tan2d", "vslnet"):
        rows.append(Row(model, f"moments:{model}", dataset, {"epochs": 15}))
    rows.append(Row("search", "moments:search", dataset))
    return Sweep("Moment models on the Charades slice", rows, SEEDS)


def build_moment_noise_sweep(data: str) -> Sweep:
    """Returns the comparison of all moment methods on the labels with injected noise."""
    rows = _make_method_rows("moments", "recorrect", f"{data}/moments_noisy")
    return Sweep("Moment methods on the Charades slice", rows, SEEDS)


def build_qa_noise_sweep(data: str) -> Sweep:
    """Returns the comparison of all QA methods on the pairs with injected noise."""
    rows = _make_method_rows("qa", "self_paced", f"{data}/qa_noisy")
    title = "QA methods on the Charades slice"
    return Sweep(title, rows, SEEDS, metrics=QA_METRICS, headline="mean")


def build_clean_labels_sweep(data: str) -> Sweep:
    """Returns `plain` and `sift` on the clean labels of both tasks, and QA on generated pairs."""
    rows = [
        Row(f"{task}, {method}", f"{task}:{method}", f"{data}/{task}", baseline=f"{task}, plain")
        for task in ("moments", "qa")
        for method in ("plain", "sift")
    ]
    rows.append(Row("generated pairs", "qa", f"{data}/generated"))
    return Sweep("Clean labels on the Charades slice", rows, SEEDS)


def build_described_sweep(data: str) -> Sweep:
    """Returns training on labels generated from descriptions, then on 10% of the human labels."""
    human_dataset = f"{data}/moments"
    subset_overrides = {"labels.fraction": 0.1}
    baseline = "a tenth alone"
    rows = [
        Row(method, f"moments:{method}", f"{data}/described", {"epochs": 12})
        for method in ("plain", "recorrect", "sift")
    ]
    rows += [
        Row(baseline, "moments", human_dataset, subset_overrides, baseline=baseline),
        Row(
            "sift, then a tenth",
            "moments:supervised",
            human_dataset,
            subset_overrides,
            start="sift",
            baseline=baseline,
        ),
    ]
    return Sweep("Moments from descriptions, on the Charades slice", rows, SEEDS)


def build_cosine_sweep(data: str) -> Sweep:
    """Returns the ablation of ReCorrect's modules on aligned CLIP features, with a small `span`."""
    variants = {}
    for contrast in CONTRAST_FUNCTIONS:
        overrides = make_module_overrides("clean") | {"method.contrast": contrast}
        variants[f"clean, {contrast}"] = overrides
    variants["adjust"] = make_module_overrides("adjust")
    for warm_up in (0.0, 0.6):
        overrides = make_module_overrides("correct") | {"method.warm_up": warm_up}
        variants[f"correct, {warm_up}"] = overrides
    variants["all three"] = {}

    rows = []
    for label_source, epoch_count in (("noisy", 20), ("described", 8)):
        dataset = f"{data}/{label_source}_b32"
        baseline = f"{label_source}: plain"
        size_overrides = {"epochs": epoch_count, "model.members": 2}
        for method in ("plain", "sift"):
            name = f"{label_source}: {method}"
            rows.append(Row(name, f"moments:{method}", dataset, size_overrides, baseline=baseline))
        for variant, variant_overrides in variants.items():
            name = f"{label_source}: {variant}"
            overrides = size_overrides | variant_overrides
            rows.append(Row(name, "moments:recorrect", dataset, overrides, baseline=baseline))
    return Sweep("ReCorrect's modules on CLIP's cosine", rows, (0,))


def build_paper_models_sweep(data: str) -> Sweep:
    """Returns the comparison of the models of Zeng et al., with and without the video."""
    dataset = f"{data}/qa"
    models = ("e_vqa", "e_mn", "e_sa", "e_ss")
    rows = [Row("retrieval", "qa:retrieval", dataset)]
    for model in models:
        overrides = {"clips": 16} if model == "e_mn" else {}  # This shortens E-MN's training.
        rows.append(Row(model, f"qa:{model}", dataset, overrides))
    # A non-visual model learns only each question's most frequent answer, so 3 epochs suffice.
    for model in models:
        rows.append(Row(f"{model}, non-visual", f"qa:{model},non_visual", dataset, {"epochs": 3}))
    # The speedup of these two models over PyTorch depends on bfloat16.
    for model in ("e_vqa", "e_sa"):
        name = f"{model}, float32"
        rows.append(Row(name, f"qa:{model}", dataset, {"precision": "float32"}, baseline=model))
    metrics = (
        "yes_no",
        "acc_dagger_yes",
        "acc_dagger_no",
        "others",
        "WUPS@0.0",
        "WUPS@0.9",
        "mean",
    )
    title = "The paper's QA models on the Charades slice"
    return Sweep(title, rows, overrides={"precision": "bfloat16"}, metrics=metrics, headline="mean")


def build_moment_precision_sweep(data: str) -> Sweep:
    """Returns the comparison of bfloat16 with float32 for `span` and `simbase`."""
    rows = _make_precision_rows("moments", "span", data)
    rows += _make_precision_rows("moments", "simbase", data)
    return Sweep("Moments in both precisions", rows, SEEDS)


def build_qa_precision_sweep(data: str) -> Sweep:
    """Returns the comparison of bfloat16 with float32 for `attend`."""
    rows = _make_precision_rows("qa", "attend", data)
    return Sweep("QA in both precisions", rows, SEEDS, headline="mean")


def _make_method_rows(task: str, paper_method: str, dataset: str) -> list[Row]:
    """Returns a row for `plain`, which is the baseline, and one for each method."""
    methods = ("plain", paper_method, "sift", *SHARED_METHODS)
    return [Row(method, f"{task}:{method}", dataset) for method in methods]


def _make_precision_rows(task: str, model: str, data: str) -> list[Row]:
    """Returns a float32 row, and a bfloat16 row that is compared with it."""
    config = f"{task}:{model}"
    dataset = f"{data}/{task}"
    baseline = f"{model}, float32"
    return [
        Row(baseline, config, dataset, {"precision": "float32"}),
        Row(f"{model}, bfloat16", config, dataset, {"precision": "bfloat16"}, baseline=baseline),
    ]
