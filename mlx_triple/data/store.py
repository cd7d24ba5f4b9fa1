"""The token store: a list of files, tokenized once into a memory-mapped cache entry.

An entry is a folder of `codes`, `bounds` and `manifest.json`. The manifest is removed before the others
change and written after they are on disk, so an entry that has one is whole.
"""

import errno
import hashlib
import json
import logging
import mmap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from ..errors import UserError
from ..support.paths import cache_dir
from ..support.storage import sync, write_json
from .encoder import encode_documents
from .fingerprints import changes, fingerprint
from .readers import Progress, Reader
from .sources import Source, empty_error
from .tally import report
from .tokenizer import Tokenizer

logger = logging.getLogger(__name__)

FORMAT = 3  # raise it whenever the same files would give other codes


class Store(NamedTuple):
    codes: np.ndarray  # (N,): see `stream.unpack`
    bounds: np.ndarray  # (documents + 1,): where each begins, then N
    chats: int
    byte_scale: float  # true bytes of text for each byte that its tokens spell
    fingerprints: dict[str, str]  # the SHA-256 of each file, by name
    faithful: bool  # whether the tokens spell the text


def open_store(
    sources: Sequence[Source],
    tokenizer: Tokenizer,
    mask_prompt: bool = False,
    progress: Progress | None = None,
) -> Store:
    """The tokens of `sources`, from the cache unless a file's content has changed."""
    files = [[str(source.path.resolve()), *source.reading] for source in sources]
    key = json.dumps([FORMAT, files, tokenizer.fingerprint])
    folder = cache_dir() / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:32]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens give away the text
    dtype = np.dtype("<i2" if tokenizer.vocab_size <= 1 << 15 else "<i4")
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        logger.info("Waiting for another process that is tokenizing the same data.")
        lock.acquire()
    try:
        manifest = _read_manifest(folder, dtype)
        digests, template = fingerprint(sources), [tokenizer.template.source, mask_prompt]
        # The template and the masking matter only to chats.
        if (
            not manifest
            or manifest["digests"] != [*digests.values()]
            or manifest["template"] not in (None, template)
        ):
            manifest = _build(folder, dtype, sources, tokenizer, mask_prompt, progress)
            manifest |= {"digests": [*digests.values()], "template": template if manifest["chats"] else None}
            if changed := changes(digests, fingerprint(sources)):
                raise UserError(f"the data changed while it was being read: {changed}")
            write_json(folder / "manifest.json", manifest)
        return Store(
            _mapped(folder / "codes", dtype),
            _mapped(folder / "bounds", np.dtype("<i8")),
            manifest["chats"],
            manifest["text_bytes"] / manifest["token_bytes"] if manifest["token_bytes"] else 1.0,
            digests,
            report(manifest["tally"], sources),
        )
    finally:
        lock.release()


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # A batch reads a few short windows, and reading ahead around each would triple its time from a cold disk.
    mapping.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapping, dtype)


def _read_manifest(folder: Path, dtype: np.dtype) -> dict[str, Any] | None:
    """The manifest of a whole entry, or None."""
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        sizes = [(folder / name).stat().st_size for name in ("codes", "bounds")]
        return (
            manifest
            if sizes == [manifest["tokens"] * dtype.itemsize, (manifest["documents"] + 1) * 8]
            else None
        )
    except (OSError, ValueError, KeyError):
        return None


def _build(
    folder: Path,
    dtype: np.dtype,
    sources: Sequence[Source],
    tokenizer: Tokenizer,
    mask_prompt: bool,
    progress: Progress | None,
) -> dict[str, Any]:
    """Write `codes` and `bounds`, and return their counts."""
    _clear(folder)
    counts = dict.fromkeys(("tokens", "documents", "chats", "text_bytes", "token_bytes"), 0)
    reader, tally = Reader(sources), Counter[str]()
    try:
        with (folder / "codes").open("wb") as codes, (folder / "bounds").open("wb") as bounds:
            for part in encode_documents(reader, tokenizer, mask_prompt):
                codes.write(part.codes.astype(dtype).data)
                bounds.write((part.starts + counts["tokens"]).astype("<i8").data)
                amounts = (len(part.codes), len(part.starts), part.chats, part.text_bytes, part.token_bytes)
                counts = {name: counts[name] + amount for name, amount in zip(counts, amounts, strict=True)}
                tally.update(part.tally)
                if progress:
                    progress(reader.bytes_read, reader.total_bytes)
            bounds.write(counts["tokens"].to_bytes(8, "little"))
        sync(folder / "codes")
        sync(folder / "bounds")
        if not counts["tokens"]:
            report(tally, sources)
            raise empty_error(sources)
    except BaseException as error:
        _clear(folder)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(
                f"no room for tokens in {folder.parent}; set MLX_TRIPLE_CACHE to a larger disk"
            ) from error
        raise
    return {**counts, "tally": tally}


def _clear(folder: Path) -> None:
    # Unlinking, unlike overwriting, leaves a running process with the tokens that it has mapped.
    for name in ("manifest.json", "codes", "bounds"):
        (folder / name).unlink(missing_ok=True)
