"""Tests of rows and sweeps, and of the built-in sweeps."""

import pytest

from core_jax.errors import UserError
from tests.helpers.written_runs import make_moment_labels, write_random_dataset
from vidsift.sweep import Row, Sweep, controls, load_sweep, varying
from vidsift.sweep.grid import list_builtin_sweeps
from vidsift.sweep.trial_config import build_trial_config, validate_sweep

# Each case has a sweep, and the dataset for each parameter of its `get_sweep`.
BUILTIN_SWEEP_CASES = [
    ("benchmark:tacos", {"data": "moments"}),
    ("cleaning_ratio", {"data": "moments"}),
    ("cleaning_ratio", {"data": "moments", "pretrain": "moments"}),
    ("data_size", {"data": "moments"}),
    ("data_size", {"data": "qa"}),
    ("data_size", {"data": "moments", "pretrain": "moments"}),
    ("methods", {"data": "moments"}),
    ("methods", {"data": "qa"}),
    ("modules", {"data": "moments"}),
    ("modules", {"data": "moments", "pretrain": "moments", "pseudo": "pseudo"}),
    ("noise_rate", {"data": "moments"}),
    ("noise_rate", {"data": "qa"}),
    ("ood", {"data": "moments"}),
    ("ood", {"data": "moments", "pretrain": "moments"}),
    ("settings", {"data": "moments"}),
    ("settings", {"data": "moments", "pretrain": "moments", "pseudo": "pseudo"}),
    ("video_qa", {"data": "qa"}),
]
CONFIG_TEMPLATE = """
from vidsift.configs import {task}

def get_config({parameters}):
    config = {task}.get_config({arguments})
    config.eval_batch_size = 77
    return config
"""


def write_config_file(directory, task, parameters="options=''", arguments="options"):
    path = directory / "My-Model.py"
    path.write_text(CONFIG_TEMPLATE.format(task=task, parameters=parameters, arguments=arguments))
    return str(path)


def build_configs_by_row(sweep, workdir):
    validate_sweep(sweep, workdir)
    return {
        row.name: build_trial_config(sweep, sweep.get_trial(row.name, 0), workdir)
        for row in sweep.rows
    }


@pytest.fixture(scope="module")
def dataset_paths(moment_data, qa_data, tmp_path_factory):
    pseudo_data = write_random_dataset(
        tmp_path_factory.mktemp("data") / "pseudo",
        train=make_moment_labels("a", "it"),
        test=make_moment_labels("b"),
    )
    return {"moments": moment_data, "qa": qa_data, "pseudo": pseudo_data}


def test_varying_gives_negative_values_distinct_directories():
    rows = varying("moments", "data", {"view": ["-1", "1"], "rate": ["1e-3"]}).rows
    assert [row.directory_name for row in rows] == ["view-minus1-rate-1e-3", "view-1-rate-1e-3"]


@pytest.mark.parametrize(
    "row",
    [
        Row("a", "moments", ""),
        Row("..", "moments", ""),
        Row("B", "moments", "", start="B"),
        Row("B", None, ""),
        Row("B", "moments", "", baseline="C"),
    ],
)
def test_sweep_rejects_invalid_row(row):
    with pytest.raises(UserError, match=f"row '{row.name}'"):
        Sweep("", [Row("A", "moments", ""), row])


def test_builtin_sweep_cases_cover_every_sweep():
    assert {spec.partition(":")[0] for spec, _ in BUILTIN_SWEEP_CASES} == set(list_builtin_sweeps())


@pytest.mark.parametrize(("spec", "dataset_names"), BUILTIN_SWEEP_CASES)
def test_builtin_sweep_has_valid_distinct_trials(spec, dataset_names, dataset_paths, tmp_path):
    datasets = {parameter: dataset_paths[name] for parameter, name in dataset_names.items()}
    sweep = load_sweep(spec, **datasets)
    validate_sweep(sweep, tmp_path)
    configs = [
        (trial.row.shown, build_trial_config(sweep, trial, tmp_path).to_json(sort_keys=True))
        for trial in sweep.trials
        if trial.row.config and not trial.row.drop_like
    ]
    assert len(set(configs)) == len(configs) > 3


def test_load_sweep_option_selects_model(moment_data, tmp_path):
    sweep = load_sweep("settings:simbase", data=moment_data)
    model_names = {build_trial_config(sweep, trial, tmp_path).model.name for trial in sweep.trials}
    assert model_names == {"simbase"}


@pytest.mark.parametrize("name", list_builtin_sweeps())
def test_builtin_sweep_takes_config_file_as_model(name, dataset_paths, tmp_path):
    task = "qa" if name == "video_qa" else "moments"
    prefix = "benchmark:tacos," if name == "benchmark" else f"{name}:"
    builtin_model = "attend" if task == "qa" else "span"
    path = write_config_file(tmp_path, task)
    builtin_sweep, sweep = (
        load_sweep(prefix + model, data=dataset_paths[task]) for model in (builtin_model, path)
    )
    configs = [
        config
        for config in build_configs_by_row(sweep, tmp_path).values()
        if config.model.name != "retrieval"
    ]
    expected_methods = [
        config.method.name
        for config in build_configs_by_row(builtin_sweep, tmp_path).values()
        if config.model.name != "retrieval"
    ]
    assert {config.eval_batch_size for config in configs} == {77}
    assert [config.method.name for config in configs] == expected_methods


@pytest.mark.parametrize("name", list_builtin_sweeps())
def test_builtin_sweep_takes_config_file_as_extra_row(name, dataset_paths, tmp_path):
    task = "qa" if name == "video_qa" else "moments"
    path = write_config_file(tmp_path, task, parameters="", arguments="")
    spec = "benchmark:tacos" if name == "benchmark" else name
    sweep = load_sweep(spec, {"Ours": path}, data=dataset_paths[task])
    rows = [row for row in sweep.rows if row.config == path]
    assert len(rows) == (5 if name in ("noise_rate", "data_size") else 1)
    assert all(row.name.startswith("Ours") for row in rows)
    validate_sweep(sweep, tmp_path)


def test_extra_row_of_zero_shot_sweep_trains_on_pretraining_data(dataset_paths):
    datasets = {"data": dataset_paths["moments"], "pretrain": dataset_paths["pseudo"]}
    sweep = load_sweep("modules", {"Ours": "moments:detr"}, **datasets)
    row = sweep.get_trial("Ours", 0).row
    assert (row.config, row.data) == (None, datasets["data"])
    assert sweep.get_trial(row.start, 0).row.data == datasets["pretrain"]


@pytest.mark.parametrize("parameters", ["", "options=''"])
def test_sweep_of_methods_rejects_file_that_ignores_options(parameters, moment_data, tmp_path):
    path = write_config_file(tmp_path, "moments", parameters, arguments="")
    with pytest.raises(UserError, match=r"My-Model\.py does not apply.*--row"):
        load_sweep(f"methods:{path}", data=moment_data)


@pytest.mark.parametrize(
    ("spec", "task", "expected_methods"),
    [
        ("methods:detr,ELR,mean_teacher", "moments", "plain elr mean_teacher plain"),
        ("methods:all", "qa", "plain self_paced sift mean_teacher co_teaching elr plain plain"),
        ("noise_rate:co_teaching", "moments", "plain co_teaching " * 5),
    ],
)
def test_options_select_methods(spec, task, expected_methods, dataset_paths, tmp_path):
    configs = build_configs_by_row(load_sweep(spec, data=dataset_paths[task]), tmp_path)
    assert [config.method.name for config in configs.values()] == expected_methods.split()


def test_benchmark_applies_its_options_only_to_models_with_their_fields(moment_data):
    sweep = load_sweep("benchmark:tvsum,span,simbase,search", data=moment_data)
    expected_configs = ["moments:span,highlights", "moments:simbase", "moments:search"]
    assert [row.config for row in sweep.rows[1:]] == expected_configs


def test_random_drop_control_has_effective_batch_size_of_treatment(moment_data, tmp_path):
    plain = Row("Plain", "moments", moment_data, latex="$p$")
    cleaner = Row("Cleaned", "moments:recorrect", moment_data, {"accumulation_steps": 4})
    control_rows = controls(plain, cleaner)
    configs = build_configs_by_row(Sweep("", [plain, cleaner, *control_rows]), tmp_path)
    assert [config.accumulation_steps for config in configs.values()] == [1, 4, 1, 4]
    assert [row.latex for row in control_rows] == ["", ""]
