"""The token store: a list of files, tokenized once into a memory-mapped cache entry.

An entry is a folder of `codes`, `bounds`, `is_chat` and `manifest.json`. The manifest is removed before the
others change and written after they are on disk, so an entry that has one is whole. It holds their
checksums, for what may happen to them later.
"""

import errno
import hashlib
import json
import logging
import mmap
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from ..errors import UserError
from ..support.storage import sync, write_json
from .cache import advise, cache_folder, checksum, mapped
from .encoder import encode_documents
from .fingerprints import changes, fingerprint
from .readers import Progress, Reader
from .sources import Source, empty_error
from .stream import Documents, TokenStream
from .tally import report
from .tokenizer import Tokenizer

logger = logging.getLogger(__name__)

FORMAT = 3  # raise it whenever the same files would give other codes


class Store(NamedTuple):
    documents: Documents
    chats: int
    byte_lengths: np.ndarray | None  # None if the tokenizer cannot spell the text
    fingerprints: dict[str, str]  # the SHA-256 of each file, by name

    @property
    def identity(self) -> str:
        """The same for the same tokens, wherever their files lie and whichever of them are scored."""
        described = json.dumps([*self.fingerprints.values(), len(self.documents.codes)])
        return hashlib.sha256(described.encode()).hexdigest()

    def stream(self, spans: np.ndarray, pack: bool = True, chats: bool = False) -> TokenStream:
        codes, bounds, _, tokenizer = self.documents
        return TokenStream(codes, spans, tokenizer.pad_id, pack, self.byte_lengths, chats, bounds)


def open_store(
    sources: Sequence[Source],
    tokenizer: Tokenizer,
    mask_prompt: bool = False,
    progress: Progress | None = None,
) -> Store:
    """The tokens of `sources`, from the cache unless a file's content has changed."""
    files = [[str(source.path.resolve()), *source.reading] for source in sources]
    key = json.dumps([FORMAT, files, tokenizer.fingerprint])
    folder = cache_folder(f"tokens/{hashlib.sha256(key.encode()).hexdigest()[:32]}")
    dtypes = {"codes": "<i2" if tokenizer.vocab_size <= 1 << 15 else "<i4", "bounds": "<i8", "is_chat": "?"}
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        logger.info("Waiting for another process that is tokenizing the same data.")
        lock.acquire()
    try:
        digests, template = fingerprint(sources), [tokenizer.template.source, mask_prompt]
        manifest = _read_manifest(folder, dtypes, [*digests.values()], template)
        if not manifest:
            manifest = _build(folder, dtypes, sources, tokenizer, mask_prompt, progress)
            manifest |= {"digests": [*digests.values()], "template": template if manifest["chats"] else None}
            if changed := changes(digests, fingerprint(sources)):
                raise UserError(f"the data changed while it was being read: {changed}")
            write_json(folder / "manifest.json", manifest)
        codes, bounds, is_chat = _arrays(folder, dtypes)
    finally:
        lock.release()
    # A batch reads a few short windows, and reading ahead around each would triple its time from a cold disk.
    advise(codes, mmap.MADV_RANDOM)
    # Tokens may spell a little more or less than the text, as when a tokenizer adds a space.
    scale = manifest["text_bytes"] / manifest["token_bytes"] if manifest["token_bytes"] else 1.0
    byte_lengths = tokenizer.byte_lengths * scale if report(Counter(manifest["tally"]), sources) else None
    return Store(Documents(codes, bounds, is_chat, tokenizer), manifest["chats"], byte_lengths, digests)


def _arrays(folder: Path, dtypes: dict[str, str]) -> list[np.ndarray]:
    with ExitStack() as files:
        return [
            mapped(files.enter_context((folder / name).open("rb")), np.dtype(dtype))
            for name, dtype in dtypes.items()
        ]


def _read_manifest(
    folder: Path, dtypes: dict[str, str], digests: list[str], template: list[Any]
) -> dict[str, Any] | None:
    """The manifest of an entry that is whole, sound and made of the same content, or None."""
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        # The template and the masking matter only to chats.
        same = manifest["digests"] == digests and manifest["template"] in (None, template)
        return manifest if same and manifest["crc32"] == [*map(checksum, _arrays(folder, dtypes))] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _build(
    folder: Path,
    dtypes: dict[str, str],
    sources: Sequence[Source],
    tokenizer: Tokenizer,
    mask_prompt: bool,
    progress: Progress | None,
) -> dict[str, Any]:
    """Write the arrays, and return their counts and checksums."""
    _clear(folder, dtypes)
    counts: Counter[str] = Counter()
    tally: Counter[str] = Counter()
    reader = Reader(sources)
    try:
        with ExitStack() as stack:
            codes, bounds, is_chat = (stack.enter_context((folder / name).open("wb")) for name in dtypes)
            for part in encode_documents(reader, tokenizer, mask_prompt):
                codes.write(part.codes.astype(dtypes["codes"]).data)
                bounds.write((part.starts + counts["tokens"]).astype(dtypes["bounds"]).data)
                is_chat.write(part.is_chat.data)
                counts.update(tokens=len(part.codes), chats=int(part.is_chat.sum()))
                counts.update(text_bytes=part.text_bytes, token_bytes=part.token_bytes)
                tally.update(part.tally)
                if progress:
                    progress(reader.bytes_read, reader.total_bytes)
            bounds.write(counts["tokens"].to_bytes(8, "little"))
        for name in dtypes:
            sync(folder / name)
        if not counts["tokens"]:
            report(tally, sources)
            raise empty_error(sources)
    except BaseException as error:
        _clear(folder, dtypes)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(
                f"no room for tokens in {folder.parent}; set MLX_TRIPLE_CACHE to a larger disk"
            ) from error
        raise
    return {**counts, "tally": tally, "crc32": [*map(checksum, _arrays(folder, dtypes))]}


def _clear(folder: Path, names: Iterable[str]) -> None:
    # Unlinking, unlike overwriting, leaves a running process with the tokens that it has mapped.
    for name in ("manifest.json", *names):
        (folder / name).unlink(missing_ok=True)
