"""Another name for `megatron_npu.training.preprocessing.records`."""

from megatron_npu.training.preprocessing.files import find_files
from megatron_npu.training.preprocessing.records import MAX_RECORD_CHARACTERS, Placed, Record, read_records

__all__ = ["MAX_RECORD_CHARACTERS", "Placed", "Record", "find_files", "read_records"]
