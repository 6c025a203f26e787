"""A tokenizer saved by transformers."""

import os
from collections.abc import Sequence

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.installation import require_version
from megatron_npu.limits import check_config_file


class HuggingFaceTokenizer(MegatronTokenizer):
    """A local folder, a file in one, or a name that is already in transformers' cache. Nothing is downloaded."""

    def __init__(self, path: str, trust_remote_code: bool = False) -> None:
        super().__init__(path)
        try:
            import transformers
        except ImportError as error:
            raise ConfigError(
                f"a Hugging Face tokenizer needs transformers ({error}); run: pip install 'megatron-npu[hf]'"
            ) from None
        self._path = os.path.dirname(os.path.abspath(path)) if os.path.isfile(path) else path
        check_config_file(os.path.join(self._path, "config.json"))  # which transformers reads too
        fix = "give a local folder that holds tokenizer.json and tokenizer_config.json"
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._path, local_files_only=True, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # The tokenizers library raises plain Exception.
            cause = " ".join(str(error).split()) if os.path.exists(path) else "there is no such folder"
            if os.path.exists(path):  # transformers 4 reads most tokenizers, but not those that 5 has saved
                require_version(transformers, f"the tokenizer in {path} does not load ({cause}), and perhaps")
            raise DataError(f"cannot load a Hugging Face tokenizer from {path}: {cause}; {fix}") from None
        ids = set(self.tokenizer.get_vocab().values())
        # Given only a config.json, transformers makes a tokenizer that knows nothing but its special tokens.
        if ids <= set(self.tokenizer.all_special_ids) | set(self.tokenizer.get_added_vocab().values()):
            raise DataError(f"{path} holds no vocabulary; {fix}")
        # transformers' own `vocab_size` leaves out added tokens, and `len` misses gaps between ids.
        self._vocab_size = max(len(self.tokenizer), max(ids) + 1)

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, verbose=False)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([int(token) for token in ids])

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    @property
    def eod(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise DataError(f"the tokenizer in {self._path} has no end token; set eos_token in tokenizer_config.json")
        return self.tokenizer.eos_token_id
