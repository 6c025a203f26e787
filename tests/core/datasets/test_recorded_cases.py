"""Files and samples recorded from Megatron Core 0.12.1."""

import json
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.numpy import load_file

from megatron_npu.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron_npu.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron_npu.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron_npu.core.datasets.utils import Split


def cases(reference_dir, kind):
    folder = reference_dir / "data"
    found = [case for path in sorted(folder.glob("*.json")) if (case := json.loads(path.read_text()))["kind"] == kind]
    assert found
    for case in found:
        yield case, [str(folder / prefix) for prefix in case["prefixes"]], load_file(folder / case["tensors"])


def test_recorded_files_are_read_and_written_alike(reference_dir, tmp_path):
    for case, (prefix,), recorded in cases(reference_dir, "indexed"):
        dataset = IndexedDataset(prefix)
        np.testing.assert_array_equal(np.concatenate(dataset[:]), recorded["tokens"])
        np.testing.assert_array_equal(dataset.sequence_lengths, recorded["sequence_lengths"])
        np.testing.assert_array_equal(dataset.document_indices, recorded["document_indices"])
        builder = IndexedDatasetBuilder(tmp_path / "copy.bin", dtype=dataset[0].dtype.type)
        for first, end in zip(dataset.document_indices[:-1], dataset.document_indices[1:], strict=True):
            for sequence in dataset[first:end]:
                builder.add_item(torch.tensor(sequence.astype(np.int64)))
            builder.end_document()
        builder.finalize(tmp_path / "copy.idx")
        for extension in ("bin", "idx"):
            original = reference_dir / "data" / f"{case['prefixes'][0]}.{extension}"
            assert (tmp_path / f"copy.{extension}").read_bytes() == original.read_bytes()


def test_recorded_samples_match_when_built_and_when_cached(reference_dir, tmp_path):
    for case, prefixes, recorded in [*cases(reference_dir, "samples")] * 2:
        tokenizer = SimpleNamespace(**case["tokenizer"], unique_identifiers={})
        config = GPTDatasetConfig(
            blend=(prefixes, case["weights"]), path_to_cache=str(tmp_path), tokenizer=tokenizer, **case["config"]
        )
        datasets = BlendedMegatronDatasetBuilder(GPTDataset, case["sizes"], lambda: True, config).build()
        ours = {
            f"{split.name}/{field}": np.stack([np.asarray(sample[field]) for sample in dataset])
            for split, dataset in zip(Split, datasets, strict=True)
            if dataset is not None
            for field in dataset[0]
        }
        assert ours.keys() == recorded.keys(), case["tensors"]
        for name, values in ours.items():
            np.testing.assert_array_equal(values, recorded[name], f"{case['tensors']} {name}")
            assert name.endswith("dataset_id") or values.dtype == recorded[name].dtype
