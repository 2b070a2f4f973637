"""What the train step minimizes: a loss function, its settings and a method's auxiliary state."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from core_jax.batch import Batch
from core_jax.errors import UserError
from core_jax.modeling.contract import LOSS_CONTRACT, report_contract_errors
from core_jax.modeling.modes import Variables, select_network


class StepContext(NamedTuple):
    """The step's values that a loss receives if it has a parameter named `context`.

    Attributes:
        params: The parameters. The loss is differentiated through them.
        averaged_variables: The moving average of the variables, or None if the stage has none.
        step: The number of completed updates in the stage.
        progress: The completed fraction of the stage.
        key: A PRNG key that is new in every step.
        batch: The model's input, after any augmentation.
        sown: The collections that the model filled with `sow` in this call, such as "losses".
    """

    params: Any
    averaged_variables: Variables | None
    step: Int[Array, ""]
    progress: Float[Array, ""]
    key: Array
    batch: Batch
    sown: Variables

    @property
    def mask(self) -> Bool[Array, " labels"]:
        """False for the padding labels of the batch."""
        return self.batch.mask

    def select_network(self, index: int) -> StepContext:
        """Returns the context of network `index`, in a stage that trains several networks."""
        averaged = self.averaged_variables
        return self._replace(
            params=self.params[index],
            averaged_variables=averaged and select_network(averaged, index),
            sown=select_network(self.sown, index),
        )

    @classmethod
    def for_evaluation(
        cls, variables: Variables, batch: Batch, sown: Variables | None = None
    ) -> StepContext:
        """Returns a context outside training: `step` is 0, `progress` is 1, and `key` is fixed."""
        return cls(
            params=variables["params"],
            averaged_variables=variables,
            step=jnp.int32(0),
            progress=jnp.float32(1),
            key=jax.random.PRNGKey(0),
            batch=batch,
            sown=sown or {},
        )


def _keep_memory(outputs: Any, batch: Batch, memory: Any, progress: Array) -> Any:
    """Returns `memory` unchanged."""
    return memory


class Objective(NamedTuple):
    """A loss to minimize, and an update of the method's auxiliary state after each step.

    Attributes:
        loss: Called as `loss(outputs, batch, memory)`, with `params=` and `context=` too if it
            has those parameters. It returns terms as `LossFunction` describes.
        update_memory: Called as `update_memory(outputs, batch, memory, progress)`, with
            `context=` too if it has that parameter. `progress` is the completed fraction of the
            stage. It returns the new memory, which must be the same for every shard.
    """

    loss: Callable[..., Any]
    update_memory: Callable[..., Any] = _keep_memory


class LossFunction:
    """Binds a loss function to its settings, and passes it `params` and `context` if it takes them.

    The function returns one value for each label, or a dict of named terms, which are summed. A
    term may also be a scalar, such as a penalty on the parameters. If a term is named "loss", it is
    the total, and the other terms are only logged.

    Args:
        function: The loss function, or another `LossFunction` whose settings are extended.
        **settings: Keyword arguments for every call of `function`.
    """

    def __init__(self, function: Callable[..., Any], **settings: Any) -> None:
        if isinstance(function, LossFunction):
            settings = function.settings | settings
            function = function.function
        self.function: Callable[..., Any] = function
        self.settings: dict[str, Any] = settings

    def compute_terms(
        self, *arguments: Any, params: Any = None, context: StepContext | None = None
    ) -> Any:
        """Returns the function's result for `arguments`, without summing its terms.

        Args:
            *arguments: The outputs and the target.
            params: The model's parameters. The default is `context.params`.
            context: The values of the current step.

        Raises:
            UserError: If the function raises an exception, or takes a value that is not given.
        """
        if params is None and context is not None:
            params = context.params
        keywords = dict(self.settings)
        parameters = inspect.signature(self.function).parameters
        if "params" in parameters:
            if params is None:
                raise UserError(
                    "this loss reads the parameters: call it with params=weights['params']"
                )
            keywords["params"] = params
        if takes_context(self.function) and "context" not in keywords:
            if context is None and parameters["context"].default is not None:
                raise UserError(
                    "this loss reads the step's context: call it with context=context in an "
                    "objective, and use trainer.compute_label_losses elsewhere"
                )
            keywords["context"] = context
        name = getattr(self.function, "__name__", "")
        with report_contract_errors(f"the loss {name}".rstrip(), LOSS_CONTRACT):
            return self.function(*arguments, **keywords)

    def __call__(
        self, *arguments: Any, params: Any = None, context: StepContext | None = None
    ) -> Float[Array, " labels"]:
        """Returns each label's total loss. The arguments are those of `compute_terms`."""
        terms = self.compute_terms(*arguments, params=params, context=context)
        return sum_terms(to_named_terms(terms))


def supervised(loss: Callable[..., Any]) -> Objective:
    """Returns the objective that minimizes `loss(outputs, batch.target)` and has no memory."""
    loss_function = LossFunction(loss)

    def compute_terms(
        outputs: Any,
        batch: Batch,
        memory: Any,
        params: Any = None,
        context: StepContext | None = None,
    ) -> Any:
        return loss_function.compute_terms(outputs, batch.target, params=params, context=context)

    return Objective(compute_terms)


def takes_context(function: Callable[..., Any]) -> bool:
    """Returns whether `function` has a parameter `context`, with no default other than None."""
    parameter = inspect.signature(function).parameters.get("context")
    return parameter is not None and parameter.default in (parameter.empty, None)


def to_named_terms(terms: Any) -> dict[str, Array]:
    """Returns a loss function's result as a dict of terms."""
    return dict(terms) if isinstance(terms, Mapping) else {"loss": terms}


def sum_terms(terms: dict[str, Array]) -> Array:
    """Returns the term named "loss" if there is one, and otherwise the sum of `terms`."""
    return terms["loss"] if "loss" in terms else jnp.asarray(sum(terms.values()))


def sum_over_labels(name: str, term: Array, batch: Batch) -> Array:
    """Sums the term `name` over the valid labels. A scalar counts once for each, without weights.

    Raises:
        UserError: If `term` is neither a scalar nor one value for each label of `batch`.
    """
    if not jax.tree_util.all_leaves([term]) or jnp.shape(term) not in ((), batch.mask.shape):
        raise UserError(
            f"the loss's {name!r} has the shape {jax.tree.map(jnp.shape, term)}, and needs one "
            f"value for each of the {len(batch.mask)} labels, or a scalar"
        )
    weight = batch.target.get("weight", 1) if jnp.ndim(term) else 1
    return jnp.where(batch.mask, term * weight, 0).sum()
