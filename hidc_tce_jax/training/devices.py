"""Which devices train, and which of them holds what."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from feature_extraction.errors import InputError
from hidc_tce_jax.settings import RunSettings

_AXIS = "devices"
# A CPU's copy of the features would be a second one in the same memory.
_CPU_FEATURE_BYTES = 2**27


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each device has its own seeds, or its part of every batch. What is not split is copied."""

    split: Literal["none", "seeds", "batches"] = "none"
    devices: tuple[Any, ...] = ()

    @classmethod
    def choose(cls, settings: RunSettings) -> "Layout":
        split, seeds, devices = settings.train.across_devices, settings.num_seeds, jax.devices()
        has_hosts = jax.process_count() > 1
        for_seeds = max(n for n in range(1, len(devices) + 1) if seeds % n == 0)
        uses_all = for_seeds == len(devices)
        if split == "auto":
            split = "batches" if has_hosts and not uses_all else "seeds"
        if has_hosts and (split == "none" or (split == "seeds" and not uses_all)):
            raise InputError(
                f"A job of several processes must use all its {len(devices)} devices. Make "
                f"config.num_seeds a multiple of {len(devices)}, or set "
                "config.train.across_devices=batches."
            )
        used = {"none": 1, "seeds": for_seeds, "batches": len(devices)}[split]
        return cls(split, tuple(devices[:used])) if used > 1 else cls()

    def describe(self) -> str:
        kind = jax.devices()[0].device_kind
        return f"{len(self.devices)} x {kind}, split by {self.split}" if self.devices else kind

    def put(self, tree: Any, *, seeded: bool) -> Any:
        """Places arrays that every process has whole. If `seeded`, their first axis is seeds."""
        if not self.devices:
            return jax.device_put(tree)
        sharding = self._sharding(seeded and self.split == "seeds")
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            jax.tree.map(np.asarray, tree),
        )

    def collect(self, tree: Any) -> Any:
        """The whole of placed arrays, for this process's own use. All processes must call it."""
        if jax.process_count() > 1:
            return multihost_utils.process_allgather(tree, tiled=True)
        return jax.device_get(tree) if self.devices else tree

    def over_seeds(self, function: Callable[..., Any], *seeded: Any, **shared: Any) -> Any:
        """function(*seeded, **shared), where `seeded` and the results have a first axis of seeds.

        Placed arrays come as `shared`, because inside `shard_map` a closure's cannot be indexed.
        """
        if self.split != "seeds":
            return self._constrain(function(*seeded, **shared), is_split=False)
        split, copied = PartitionSpec(_AXIS), PartitionSpec()
        return jax.shard_map(
            lambda own, common: function(*own, **common),
            mesh=self._mesh,
            in_specs=(split, copied),
            out_specs=split,
            check_vma=False,
        )(seeded, shared)

    def over_batch(self, batch: Any) -> Any:
        """Splits the rows. The compiler carries that through the loss, and sums the gradients."""
        return self._constrain(batch, is_split=True)

    def _constrain(self, tree: Any, is_split: bool) -> Any:
        if self.split != "batches":
            return tree
        return jax.lax.with_sharding_constraint(tree, self._sharding(is_split))

    @property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (_AXIS,), axis_types=(AxisType.Auto,))

    def _sharding(self, is_split: bool) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(_AXIS) if is_split else PartitionSpec())


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def room_for_features(settings: RunSettings) -> int:
    """How many bytes of features a device may hold."""
    if settings.train.feature_gigabytes:
        return int(settings.train.feature_gigabytes * 1e9)
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit // 2 if limit and has_accelerator() else _CPU_FEATURE_BYTES
