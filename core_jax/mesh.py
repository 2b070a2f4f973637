"""Data parallelism: every device holds all the weights and computes a part of the batch.

The batch is divided in one of two ways. If every component of a run is `shardable`, each device
runs the step on its own shard. Otherwise there is one shard, so that a model or a loss sees the
whole batch, and XLA partitions the computation over the devices.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from core_jax.errors import UserError

AXIS = "devices"  # The axis name that steps reduce over, under `shard_map`, `pmap` or `vmap`.
PARTITION_AXIS = "partitions"  # The mesh axis along which XLA partitions a whole batch.

_shardable_components: weakref.WeakSet[Any] = weakref.WeakSet()


def shardable[Component](component: Component) -> Component:
    """Declares that a model class, loss, method or augmentation can run on shards of a batch.

    Its result for a label must not depend on the other labels of the batch, unless it reduces over
    `AXIS` as `layers.BatchNorm` does. Its random numbers must depend on the label's id and not on
    its row, as those of `layers.Dropout` do. A subclass does not inherit the declaration.

    If all components of a run are shardable, each device runs them on its own shard, and only the
    gradients are exchanged. Otherwise they get the whole batch, and XLA partitions the computation.
    """
    _shardable_components.add(component)
    return component


def is_shardable(component: Any) -> bool:
    """Returns whether `component` has been decorated with `shardable`."""
    return any(component is declared for declared in _shardable_components)


def bind_axis[Function: Callable[..., Any]](function: Function) -> Function:
    """Returns `function` with `AXIS` bound to an axis of size 1 wherever no caller binds it."""

    @functools.wraps(function)
    def run_with_axis(*arguments: Any) -> Any:
        try:
            jax.lax.axis_size(AXIS)
        except NameError:
            results = jax.vmap(lambda: function(*arguments), axis_name=AXIS, axis_size=1)()
            return jax.tree.map(lambda x: x[0], results)
        return function(*arguments)

    return cast(Function, run_with_axis)


def partition_rows[Tree](tree: Tree) -> Tree:
    """Asks XLA to divide the first axis of each array among the devices of a whole batch."""
    if PARTITION_AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return tree
    return jax.lax.with_sharding_constraint(tree, P(PARTITION_AXIS))


class Devices:
    """A mesh of a run's devices, on one host or several.

    Args:
        count: The number of devices to use, starting from the first. 0 uses all of them.
        available_devices: The devices to choose from. By default, `jax.devices()`.
        whole_batch: Whether all devices compute one shard together, instead of one each.

    Attributes:
        mesh: The mesh, whose axis `AXIS` has one entry for each shard.
        device_count: The number of devices on all hosts.
        shard_count: The number of shards of a batch.
        replicated_sharding: The sharding of an array that every device holds in full.
        batch_sharding: The sharding of an array that is split into shards along its first axis.
        local_device_mask: True for each device of the mesh that belongs to this process.
        local_shard_mask: True for each shard on which a device of this process works.
        is_cpu: Whether the devices are CPUs.

    Raises:
        UserError: If fewer than `count` devices are available.
    """

    def __init__(
        self, count: int = 0, available_devices: Sequence[Any] = (), whole_batch: bool = False
    ) -> None:
        available_devices = available_devices or jax.devices()
        if count > len(available_devices):
            raise UserError(f"config.devices is {count}, and JAX sees {len(available_devices)}")
        devices = np.array(available_devices[: count or None])
        self.mesh = Mesh(devices, (AXIS,))
        if whole_batch and len(devices) > 1:
            self.mesh = Mesh(devices[None], (AXIS, PARTITION_AXIS))
        self.device_count = self.mesh.size
        self.shard_count = self.mesh.shape[AXIS]
        self.replicated_sharding = NamedSharding(self.mesh, P())
        self.batch_sharding = NamedSharding(self.mesh, P(AXIS))
        self.local_device_mask = np.array(
            [device.process_index == jax.process_index() for device in devices]
        )
        self.local_shard_mask = self.local_device_mask.reshape(self.shard_count, -1).any(axis=1)
        self.is_cpu = available_devices[0].platform == "cpu"
        self._reserved_bytes: dict[int, int] = {}  # By the `id` of the owner.

    def replicate_arrays(self, tree: Any) -> Any:
        """Returns `tree`, which every host holds in full, replicated on every device.

        Arrays that are already replicated are not copied.
        """
        return jax.tree.map(functools.partial(_put_on_devices, self.replicated_sharding), tree)

    def shard_arrays(self, tree: Any) -> Any:
        """Returns global arrays, sharded along axis 0, of which `tree` holds this host's rows."""
        return jax.tree.map(functools.partial(_put_on_devices, self.batch_sharding), tree)

    def reserve_memory(self, owner: object, size_bytes: int, budget_bytes: float) -> bool:
        """Reserves `size_bytes` until `owner` is garbage-collected, and returns True.

        If all reservations together would exceed `budget_bytes`, it returns False instead.
        """
        # A finalizer may remove an entry at any time, so the sum is over a copy.
        if sum(self._reserved_bytes.copy().values()) + size_bytes > budget_bytes:
            return False
        self._reserved_bytes[id(owner)] = size_bytes
        weakref.finalize(owner, self._reserved_bytes.pop, id(owner), None)
        return True

    def compile(
        self, function: Callable[..., Any], *, sharded_result: bool = False, donate: bool = False
    ) -> Any:
        """Returns a function of one shard, mapped over the mesh with `shard_map` and jitted.

        Args:
            function: Called as `function(replicated, shard, *more_replicated)`. Only the second
                argument is split into shards, along its first axis.
            sharded_result: If True, the shards' results are concatenated. If False, `function`
                must return the same result for every shard.
            donate: Whether the buffers of the first argument are donated.
        """
        mapped = jax.shard_map(
            lambda replicated, shard, extra: function(replicated, shard, *extra),
            mesh=self.mesh,
            in_specs=(P(), P(AXIS), P()),
            out_specs=P(AXIS) if sharded_result else P(),
            axis_names={AXIS},
            check_vma=False,  # Steps reduce explicitly, as they must under `pmap`.
        )

        def run_on_devices(replicated: Any, shard: Any, *extra: Any) -> Any:
            return mapped(replicated, shard, extra)

        run_on_devices.__name__ = getattr(function, "__name__", "step")  # For profiles and logs.
        return jax.jit(
            run_on_devices,
            out_shardings=self.batch_sharding if sharded_result else self.replicated_sharding,
            donate_argnums=(0,) if donate else (),
        )

    def compute_max_across_hosts(self, value: int) -> Any:
        """Returns the maximum of all hosts' `value`. It blocks only when converted with `int`."""
        if self.local_device_mask.all():
            return value
        sharding = NamedSharding(self.mesh, P(self.mesh.axis_names))
        return _put_on_devices(sharding, np.full(self.local_device_mask.sum(), value)).max()


def _put_on_devices(sharding: NamedSharding, array: Any) -> jax.Array:
    """Returns `array` with `sharding`, without a round trip through the host where possible."""
    if isinstance(array, jax.Array) and (
        sharding.is_fully_addressable or array.sharding == sharding
    ):
        return jax.device_put(array, sharding)
    return jax.make_array_from_process_local_data(sharding, np.asarray(array))
