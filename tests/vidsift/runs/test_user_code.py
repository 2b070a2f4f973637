"""Tests the collection of the sources behind a config, and the warnings about unsaved code."""

import functools
import importlib
import sys

import pytest

from core_jax.errors import UserError
from vidsift.runs.user_code import collect_user_sources, serialize_config, warn_about_unsaved_code

MODULE_SOURCE = """
GAIN = 2
call_count = 0

class Net:
    width: int = 8

    def __call__(self, x, power=3):
        global call_count
        call_count += 1
        return GAIN * x**power

def compute_loss(outputs, target):
    return outputs + target
"""


@pytest.fixture
def module_path(tmp_path, monkeypatch):
    """The file of the module `my_model`, which is not imported yet."""
    path = tmp_path / "my_model.py"
    path.write_text(MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield path
    sys.modules.pop("my_model", None)


def make_config_with_closure(gain):
    return {"loss": {"name": lambda outputs, target: gain * outputs}}


def define_in_cell(source, name):
    namespace = {"__name__": "cell"}
    exec(source, namespace)
    return namespace[name]


def test_collect_user_sources_includes_captured_values():
    sources = collect_user_sources(make_config_with_closure(1))
    assert sources == collect_user_sources(make_config_with_closure(1))
    assert sources != collect_user_sources(make_config_with_closure(2))


def test_collect_user_sources_follows_a_cell_into_reloaded_files(module_path):
    function = define_in_cell("import my_model\nf = lambda key, batch: my_model.GAIN", "f")
    config = {"augment_batch": function}
    assert collect_user_sources(config)["code/my_model.py"].decode() == MODULE_SOURCE
    module_path.write_text("GAIN = 3")
    importlib.reload(sys.modules["my_model"])
    assert collect_user_sources(config)["code/my_model.py"] == b"GAIN = 3"


def test_edit_after_first_use_keeps_the_imported_source(module_path, caplog):
    model_class = importlib.import_module("my_model").Net
    model_class()(1)
    config = {"model": {"name": model_class}}
    warn_about_unsaved_code(config)
    assert not caplog.text
    module_path.write_text(MODULE_SOURCE.replace("GAIN *", "GAIN +"))
    warn_about_unsaved_code(config)
    assert "my_model.py differs from the code that was imported" in caplog.text
    assert collect_user_sources(config) == {"code/my_model.py": MODULE_SOURCE.encode()}


@pytest.mark.parametrize(
    ("old", "new"),
    [("GAIN *", "GAIN +"), ("GAIN = 2", "GAIN = 3"), ("= 8", "= 9"), ("power=3", "power=4")],
)
def test_edit_before_first_use_is_not_recorded_as_the_loaded_code(module_path, old, new, caplog):
    module = importlib.import_module("my_model")
    edited_source = MODULE_SOURCE.replace(old, new)
    module_path.write_text(edited_source)
    stale_config = {"model": {"name": module.Net}}
    warn_about_unsaved_code(stale_config)
    assert "importlib.reload" in caplog.text

    sources = collect_user_sources({"model": {"name": importlib.reload(module).Net}})
    assert sources == {"code/my_model.py": edited_source.encode()}
    if old != "GAIN = 2":  # The old class reads the reloaded module's constants.
        assert collect_user_sources(stale_config) != sources


def test_function_patched_by_autoreload_records_the_new_source(module_path):
    function = importlib.import_module("my_model").compute_loss
    config = {"loss": {"name": function}}
    collect_user_sources(config)
    edited_source = MODULE_SOURCE.replace("+ target", "- target")
    module_path.write_text(edited_source)
    patched_code = define_in_cell(edited_source, "compute_loss").__code__
    function.__code__ = patched_code.replace(co_filename=str(module_path))
    assert collect_user_sources(config) == {"code/my_model.py": edited_source.encode()}


def test_linen_method_that_autoreload_leaves_unchanged_is_reported(module_path, caplog):
    source = "import flax.linen as nn\nclass Net(nn.Module):\n    def __call__(self): return 1"
    module_path.write_text(source)
    module = importlib.import_module("my_model")
    old_class = module.Net
    module_path.write_text(source.replace("return 1", "return 2"))
    old_class.__call__.__wrapped__ = importlib.reload(module).Net.__call__.__wrapped__
    assert old_class().apply({}) == 1
    warn_about_unsaved_code({"model": {"name": old_class}})
    assert "differs from the code that was imported" in caplog.text


@pytest.mark.parametrize(
    ("field", "consequence"),
    [
        ("model.name", "the commands that predict will not open it"),
        ("task", "the commands that predict will not open it"),
        ("loss.name", "resuming or repeating it"),
        ("augment_batch", "resuming or repeating it"),
    ],
)
def test_warning_names_a_cell_definition_and_its_consequence(field, consequence, caplog):
    warn_about_unsaved_code({field: define_in_cell(MODULE_SOURCE, "Net")})
    [message] = caplog.messages
    assert f"config.{field}, Net, is not defined in a file" in message
    assert consequence in message
    assert "`%%writefile FILE.py`" in message


def test_local_definition_is_a_problem_only_if_loading_needs_it(caplog):
    function = make_config_with_closure(1)["loss"]["name"]
    warn_about_unsaved_code({"loss": {"name": function}})
    assert not caplog.text
    warn_about_unsaved_code({"model": {"activation": function}})
    assert "cannot be imported by its name" in caplog.text


def test_partial_is_refused_except_as_a_tracker():
    partial = functools.partial(print, 1)
    with pytest.raises(UserError, match="not an instance of partial"):
        warn_about_unsaved_code({"augment_batch": partial})
    assert collect_user_sources({"trackers": partial}) == {}
    assert serialize_config({"trackers": [partial]}) == {"trackers": []}
