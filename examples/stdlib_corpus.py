"""Makes a corpus of the Python standard library's source, and a SentencePiece model of it. Nothing is downloaded."""

import argparse
import json
import random
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path

import sentencepiece

SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "lib2to3"}
LINES_PER_DOCUMENT = 120


def documents() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    for folder in [library, *sorted(path for path in library.iterdir() if path.name not in SKIPPED_FOLDERS)]:
        for path in sorted(folder.glob("*.py") if folder == library else folder.rglob("*.py")):
            if SKIPPED_FOLDERS.isdisjoint(path.relative_to(library).parts):
                lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
                for first in range(0, len(lines), LINES_PER_DOCUMENT):
                    yield textwrap.dedent("\n".join(lines[first : first + LINES_PER_DOCUMENT])).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets corpus.jsonl and tokenizer.model")
    parser.add_argument("--vocab-size", type=int, default=2048)
    args = parser.parse_args()

    texts = [text for text in documents() if text]
    random.Random(0).shuffle(texts)  # --split takes its shares in file order
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts[:800] for line in text.splitlines() if line.strip()),
        model_prefix=args.folder / "tokenizer",
        model_type="bpe",
        vocab_size=args.vocab_size,
        byte_fallback=True,
        minloglevel=2,
    )
    print(f"wrote {len(texts)} documents and a tokenizer of {args.vocab_size} pieces to {args.folder}")


if __name__ == "__main__":
    main()
