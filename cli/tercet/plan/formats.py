"""Resolves `--weights` and `--kv` to the format of each part of a model, and of its KV."""

from contextlib import suppress

from tercet.plan.devices import DeviceSpecs
from tercet.plan.efficiency import EngineFactors
from tercet_core.errors import UnsupportedModelError
from tercet_core.models.dimensions import ModelDimensions
from tercet_core.models.quantization import BF16, FP8, INT4, INT8, NVFP4, WeightFormats

FORMATS = {it.name: it for it in (BF16, FP8, INT8, NVFP4, INT4)}


def stored_as(model: ModelDimensions) -> str:
    """The format of most of the checkpoint. If Tercet does not know it, its quantisation method."""
    with suppress(UnsupportedModelError):
        formats = WeightFormats.stored(model)
        return (formats.experts if model.experts.layers else formats.mlp).name
    return str(model.quantization)


def weight_formats(model: ModelDimensions, weights: str) -> WeightFormats:
    """The checkpoint's own, if it is in that format. Otherwise those that such checkpoints usually have."""
    if weights == stored_as(model):
        return WeightFormats.stored(model)
    wanted = FORMATS[weights]
    if model.experts.layers and wanted.size < FP8.size:
        return WeightFormats.all(BF16)._replace(experts=wanted)
    return WeightFormats.all(wanted)


def usual_kv(device: DeviceSpecs, weights: str, engine: EngineFactors) -> str:
    """The KV format of the measured servers, inferred from the load at which their memory ran out."""
    narrow = engine.fp8_kv or "fp4" in device.operations
    return "fp8" if weights in ("fp8", "fp4") and narrow and "fp8" in device.operations else "bf16"
