"""Tests that the PyTorch reference implementations compute the same functions as vidsift."""

import jax
import numpy as np
import pytest

from morp_jax.methods.window_updates import refine_windows
from tests.helpers.tiny_runs import TINY_MODEL_OPTIONS, assert_close

torch = pytest.importorskip("torch", reason='needs PyTorch: pip install ".[dev]"')

from benchmarks.common.cases import TORCH_REFERENCE_MODELS, BenchmarkCase  # noqa: E402
from benchmarks.common.shapes import InputSizes  # noqa: E402
from benchmarks.speed import refinement  # noqa: E402


def convert_to_numpy(tensor):
    return tensor.detach().cpu().numpy()


@pytest.mark.parametrize(
    ("model_name", "labels_per_video"),
    [*((name, 2) for name in TORCH_REFERENCE_MODELS), ("e_mn", 3)],
)
def test_reference_model_matches_flax_outputs_loss_and_gradients(model_name, labels_per_video):
    options = dict(TINY_MODEL_OPTIONS[model_name])
    if model_name == "e_mn":
        options["memories"] = 50
    sizes = InputSizes(
        feature_width=6,
        vocabulary_size=10,
        answer_count=3,
        word_count=4,
        label_count=2 * labels_per_video,
    )
    case = BenchmarkCase(model_name, labels_per_video, sizes, **options)
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: leaf + 0.1 * rng.standard_normal(leaf.shape, np.float32),
        case.variables["params"],
    )

    def compute_loss(params):
        outputs = case.model.apply({**case.variables, "params": params}, case.batch)
        return case.loss(outputs, case.batch.target).mean(), outputs

    (loss, outputs), gradients = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(params)
    torch_model = case.torch_model.eval()
    torch_model.load_flax_params(params)
    torch_outputs = torch_model(*case.torch_inputs)
    torch_loss = torch_model.compute_loss(torch_outputs, case.torch_target)
    torch_loss.backward()
    expected = [convert_to_numpy(leaf) for leaf in jax.tree.leaves((torch_outputs, torch_loss))]
    assert_close(jax.tree.leaves((outputs, loss)), expected, 1e-4)

    # Loading the JAX gradients as weights converts them to PyTorch's layout.
    torch_model.load_flax_params(jax.device_get(gradients))
    for name, parameter in torch_model.named_parameters():
        if "bias_hh" not in name:  # It holds the forget gate's bias, a constant in Flax.
            assert_close(convert_to_numpy(parameter), convert_to_numpy(parameter.grad), 1e-4)


def test_reference_refinement_matches_refine_windows():
    similarity, spans = refinement.make_refinement_inputs(200)
    scores, windows = refine_windows(similarity, spans[:, None] / refinement.FRAME_COUNT)
    expected_scores, expected_spans = refinement.refine_spans_with_torch(
        torch.tensor(similarity), torch.tensor(spans)
    )
    assert_close(scores, expected_scores.numpy(), 1e-3)
    assert (windows[:, 0] * refinement.FRAME_COUNT == expected_spans.numpy()).all()
