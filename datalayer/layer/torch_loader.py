"""Keeps the processes of a PyTorch DataLoader from each reading the same batches."""

import sys

from datalayer.layer.settings import Settings


def register(layer_class: type) -> None:
    """Makes a DataLoader iterate over layers, if PyTorch has been imported."""
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(layer_class)


def loader_turn(layer: object, settings: Settings) -> range:
    """Which steps this process reads: all, unless it is one of several in a DataLoader."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    if info is None:
        return range(1)
    if info.dataset is layer:
        return range(info.id, sys.maxsize, info.num_workers)
    # Code around the layer may or may not be dividing its batches, so neither can be assumed.
    if settings.num_workers % info.num_workers or settings.worker_id % info.num_workers != info.id:
        raise RuntimeError(
            f"Each of this DataLoader's {info.num_workers} worker processes would repeat the same "
            "batches. Pass the layer itself, as in DataLoader(layer, batch_size=None), which "
            "divides them; or use num_workers=0, since a layer has threads of its own; or iterate "
            "over layer.replace(num_workers=ranks * info.num_workers, worker_id=rank * "
            "info.num_workers + info.id), where info is get_worker_info()."
        )
    return range(1)
