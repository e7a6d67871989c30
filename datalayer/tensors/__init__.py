"""The TensorFlow adapters."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datalayer.tensors.inference import output_specs as output_specs
    from datalayer.tensors.report import TypeReport as TypeReport
    from datalayer.tensors.report import infer_types as infer_types
    from datalayer.tensors.rows import map_rows as map_rows
    from datalayer.tensors.transforms import GraphTransform as GraphTransform

_HOMES = {
    "GraphTransform": "transforms",
    "TypeReport": "report",
    "infer_types": "report",
    "map_rows": "rows",
    "output_specs": "inference",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
