"""One model in JAX and in PyTorch, with the same weights and the same random inputs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.common.shapes import PAPER_SIZES, InputSizes, count_flops_by_precision
from benchmarks.common.steps import ModelSteps
from benchmarks.torch_baselines import moments, qa
from core_jax.kernels.normalization import normalize_l2
from core_jax.mesh import Devices

TORCH_REFERENCE_MODELS = {
    "simbase": moments.TorchSimBase,
    "span": moments.TorchSpan,
    "detr": moments.TorchDetr,
    "attend": qa.TorchAttend,
    "e_mn": qa.TorchEMN,
    "e_vqa": qa.TorchEVQA,
    "e_sa": qa.TorchESA,
    "e_ss": qa.TorchESS,
}
TORCH_OPTIMIZERS = {
    "adam": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
}
# A GPU step takes about 1 ms, and a training loop does not synchronize after each one.
GPU_STEPS_PER_CALL = 20

# The settings with which PyTorch is commonly run for speed on a GPU.
torch.backends.cudnn.benchmark = True
torch.backends.cuda.matmul.allow_tf32 = True


@dataclasses.dataclass(frozen=True)
class StepRunner:
    """A callable that runs several steps and blocks until the last has finished.

    Attributes:
        run_step: Dispatches one step and returns its result.
        wait_for_result: Blocks until that result is ready.
        measure_scratch_bytes: Returns the peak memory of one step, excluding weights and inputs.
        step_count: The number of steps in one call.
    """

    run_step: Callable[[], Any]
    wait_for_result: Callable[[Any], Any]
    measure_scratch_bytes: Callable[[], int]
    step_count: int

    def __call__(self) -> None:
        for _ in range(self.step_count):
            result = self.run_step()
        self.wait_for_result(result)


class BenchmarkCase(ModelSteps):
    """A model's steps with its PyTorch reference implementation. It takes `ModelSteps`' arguments.

    Attributes:
        torch_device: "cuda" if PyTorch detects a GPU, else "cpu".
        steps_per_call: The number of steps that one call of a `StepRunner` runs.
        torch_model: The reference implementation, with the Flax model's initial weights.
        torch_inputs: The arguments of `torch_model`, with one copy of the video for each label.
        torch_target: Each label's window, `[labels, 2]`, or answer index, `[labels]`.
    """

    def __init__(
        self,
        model_name: str,
        labels_per_video: float = 0,
        sizes: InputSizes = PAPER_SIZES,
        **model_overrides: Any,
    ) -> None:
        super().__init__(model_name, labels_per_video, sizes, **model_overrides)
        self.torch_device = "cuda" if torch.cuda.is_available() else "cpu"
        self.steps_per_call = GPU_STEPS_PER_CALL if self.torch_device == "cuda" else 1
        uses_word_ids = model_name.startswith("e_")  # The models of Zeng et al.
        text_size = sizes.vocabulary_size if uses_word_ids else sizes.feature_width
        data_sizes = [sizes.feature_width, text_size]
        if not self.is_moment_model:
            data_sizes.append(sizes.answer_count)
        options = {key: value for key, value in self.config["model"].items() if key != "name"}
        model_class = TORCH_REFERENCE_MODELS[model_name]
        self.torch_model: Any = model_class(*data_sizes, **options).to(self.torch_device)
        self.torch_model.load_flax_params(self.variables["params"])

        batch = self.batch
        # PyTorch receives normalized clips, whereas vidsift's timed step normalizes them itself.
        clips = np.asarray(normalize_l2(batch.clips) if options.get("unit_clips") else batch.clips)
        text: Any
        if uses_word_ids:
            text = batch.words.astype(np.int64)
        else:
            text = batch.tokens if model_name == "detr" else batch.sentence
        windows = batch.target["windows"][:, 0]
        inputs = [clips[batch.video], text]
        if model_name == "span":
            inputs += [batch.seconds[batch.video], windows]
        target = windows if self.is_moment_model else batch.target["answer"].astype(np.int64)
        self.torch_inputs = [torch.tensor(array, device=self.torch_device) for array in inputs]
        self.torch_target = torch.tensor(target, device=self.torch_device)

    def make_jax_runner(self, step_type: str, precision: str | None = None) -> StepRunner:
        """Returns a runner of vidsift's `step_type` step in `precision` (default: the config's)."""
        devices = Devices(1)
        step, create_state = self.build_step(step_type, devices, precision)
        state = devices.replicate_arrays(create_state(self.variables))
        batch = devices.shard_arrays(self.batch)

        def run_step() -> Any:
            nonlocal state
            result = step(state, batch)
            if step_type == "train":
                state = result[0]  # The previous state was donated.
            return result

        def measure_scratch_bytes() -> int:
            return step.lower(state, batch).compile().memory_analysis().temp_size_in_bytes

        return StepRunner(
            run_step, jax.block_until_ready, measure_scratch_bytes, self.steps_per_call
        )

    def count_flops(self, step_type: str) -> int:
        """Returns the FLOPs of the products and convolutions in vidsift's `step_type` step."""
        step, create_state = self.build_step(step_type, Devices(1))
        closed_jaxpr = jax.make_jaxpr(step)(create_state(self.variables), self.batch)
        return count_flops_by_precision(closed_jaxpr.jaxpr).total()

    def make_torch_runner(
        self,
        step_type: str,
        precision: str,
        *,
        use_compile: bool = False,
        use_cuda_graph: bool = False,
    ) -> StepRunner:
        """Returns a runner of the reference implementation's step.

        Args:
            step_type: "train", "infer" or "ratio_test".
            precision: "float32", or "bfloat16" for autocast.
            use_compile: Whether to apply `torch.compile` to the model and the loss.
            use_cuda_graph: Whether to capture the whole step as one CUDA graph and replay that.
        """
        optimizer = self._create_torch_optimizer(use_cuda_graph)
        clip_norm = self.config["optimizer"]["clip_norm"]
        model = self.torch_model
        compute_loss = self.torch_model.compute_loss
        if use_compile:
            model = torch.compile(model)
            compute_loss = torch.compile(compute_loss)
        clips, *other_inputs = self.torch_inputs

        def apply_model(clips: torch.Tensor) -> Any:
            with torch.autocast(
                self.torch_device,
                torch.bfloat16,
                enabled=precision == "bfloat16",
                cache_enabled=not use_cuda_graph,
            ):
                return model(clips, *other_inputs)

        def update_weights() -> None:
            optimizer.zero_grad()
            compute_loss(apply_model(clips), self.torch_target).backward()
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(self.torch_model.parameters(), clip_norm)
            optimizer.step()

        def compute_label_losses(clips: torch.Tensor) -> torch.Tensor:
            logits = apply_model(clips)
            return torch.nn.functional.cross_entropy(logits, self.torch_target, reduction="none")

        def compute_loss_ratios() -> torch.Tensor:
            return compute_label_losses(torch.zeros_like(clips)) / compute_label_losses(clips)

        step_functions: dict[str, Callable[[], Any]] = {
            "train": update_weights,
            "infer": lambda: apply_model(clips),
            "ratio_test": compute_loss_ratios,
        }

        def run_step() -> None:
            self.torch_model.train(step_type == "train")
            with torch.set_grad_enabled(step_type == "train"):
                step_functions[step_type]()

        def synchronize_device(_: None = None) -> None:
            if self.torch_device == "cuda":
                torch.cuda.synchronize()

        def measure_scratch_bytes() -> int:
            with torch.profiler.profile(profile_memory=True) as profile:
                run_step()
                synchronize_device()
            return _compute_peak_bytes(profile)

        timed_step = _capture_cuda_graph(run_step) if use_cuda_graph else run_step
        return StepRunner(
            timed_step, synchronize_device, measure_scratch_bytes, self.steps_per_call
        )

    def _create_torch_optimizer(self, use_cuda_graph: bool) -> torch.optim.Optimizer:
        """Returns the config's optimizer, fused where PyTorch supports that."""
        config = self.config["optimizer"]
        options = {"weight_decay": config["weight_decay"]}
        if config["name"] != "rmsprop":
            options["fused"] = True
        if use_cuda_graph and config["name"] != "sgd":
            options["capturable"] = True
        optimizer_class = TORCH_OPTIMIZERS[config["name"]]
        return optimizer_class(self.torch_model.parameters(), config["learning_rate"], **options)


def _compute_peak_bytes(profile: Any) -> int:
    """Returns the peak of the running sum of a PyTorch profile's allocations and deallocations."""
    events = profile.profiler.kineto_results.events()
    memory_events = [event for event in events if event.name() == "[memory]"]
    memory_events.sort(key=lambda event: event.start_ns())
    return int(np.cumsum([event.nbytes() for event in memory_events]).max())


def _capture_cuda_graph(run_step: Callable[[], None]) -> Callable[[], None]:
    """Captures `run_step` as a CUDA graph, and returns a function that replays it."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # Warm-up steps compile, autotune and allocate the optimizer state.
            run_step()
    with torch.cuda.graph(graph, stream=stream):
        run_step()

    # The default argument keeps `run_step` alive, and with it the tensors that the graph writes.
    def replay_graph(_: object = run_step) -> None:
        graph.replay()

    return replay_graph
