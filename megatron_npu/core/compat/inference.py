"""The base of what a model takes as `inference_context`."""

from abc import ABC, abstractmethod


class BaseInferenceContext(ABC):
    @abstractmethod
    def is_static_batching(self) -> bool:
        """Whether all sequences of a batch advance together. The models here take no other kind."""

    def is_dynamic_batching(self) -> bool:
        return not self.is_static_batching()
