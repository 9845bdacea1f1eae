"""Pipelines, under DeepSpeed's names; see docs/pipelines.md."""

from .engine import PipelineEngine
from .module import LayerSpec, PipelineModule, TiedLayerSpec

__all__ = ["LayerSpec", "PipelineEngine", "PipelineModule", "TiedLayerSpec"]
