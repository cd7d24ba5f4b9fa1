"""The corpora and tokenizers that are fetched by name. A failed download is an error, never a substitute."""

import hashlib
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ..errors import UserError
from ..support.storage import read_json, replacing, write_json
from .cache import cache_folder


class Dataset(NamedTuple):
    repository: str
    revision: str | None
    files: dict[str, str]  # by split
    rows_are_lines: bool = False


DATASETS = {
    "wikitext-2": Dataset(
        "Salesforce/wikitext",
        "b08601e04326c79dfdd32d625aee71d232d685c3",
        {
            "train": "wikitext-2-raw-v1/train-00000-of-00001.parquet",
            "valid": "wikitext-2-raw-v1/validation-00000-of-00001.parquet",
        },
        rows_are_lines=True,
    ),
    "minimind": Dataset("jingyaogong/minimind_dataset", None, {"train": "pretrain_t2t_mini.jsonl"}),
    "minimind-sft": Dataset("jingyaogong/minimind_dataset", None, {"train": "sft_t2t_mini.jsonl"}),
}

MINIMIND_URL = (
    "https://raw.githubusercontent.com/jingyaogong/minimind/d65ef2c00ebc6082f9df11541e1b191655eddb00/model"
)
MINIMIND_SHA256 = "71f32c68cf63a15355a8fc171b7594b3d41870fe0ddb54fc6aefa55f73a4a668"


@contextmanager
def _downloading(what: str, flag: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client and its HTTP library share no base class
        reason = " ".join(str(error).split()) or type(error).__name__
        raise UserError(f"could not download {what} ({reason}); {flag} also takes a local copy") from error


def hub_dataset(name: str) -> tuple[Dataset, str]:
    """The data set of `owner/name[@revision][/part]`, and that part."""
    if not (match := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?(?:/(.*?))?/?", name)):
        raise UserError(f"hub:{name} is no data set: write hub:owner/name, or one of {', '.join(DATASETS)}")
    return Dataset(match[1], match[2], {}), match[3] or ""


def dataset_listing(dataset: Dataset) -> dict[str, int]:
    """The size of each of a data set's files. The last answer serves while the Hub cannot be reached."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    key = hashlib.sha256(f"{dataset.repository}@{dataset.revision}".encode()).hexdigest()[:32]
    kept = cache_folder("listings") / f"{key}.json"
    try:
        with _downloading(f"the data set {dataset.repository}", "--data"):
            entries = HfApi().list_repo_tree(
                dataset.repository, recursive=True, revision=dataset.revision, repo_type="dataset"
            )
            listing = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
    except UserError:
        if kept.is_file():
            return read_json(kept)
        raise
    with FileLock(kept.with_suffix(".lock")):
        write_json(kept, listing)
    return listing


def check_room(dataset: Dataset, sizes: Mapping[str, int]) -> None:
    """Refuse files that the disk cannot hold, before fetching any."""
    from huggingface_hub import constants, try_to_load_from_cache

    def is_cached(name: str) -> bool:
        found = try_to_load_from_cache(dataset.repository, name, None, dataset.revision, "dataset")
        return isinstance(found, str)

    cache = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    if (needed := sum(size for name, size in sizes.items() if not is_cached(name))) > free:
        raise UserError(
            f"{dataset.repository} needs {needed / 1e9:,.1f} GB, and {cache} has {free / 1e9:,.1f} GB free; "
            f"name a part of it, as in hub:{dataset.repository}/{next(iter(sizes))}"
        )


def dataset_file(dataset: Dataset, name: str) -> Path:
    """One file of a data set, in the Hub client's cache. The client shows the progress bar."""
    from huggingface_hub import hf_hub_download

    with _downloading(f"{name} of {dataset.repository}", "--data"):
        return Path(hf_hub_download(dataset.repository, name, repo_type="dataset", revision=dataset.revision))


def hub_tokenizer(repository: str, choices: Sequence[str], extras: Sequence[str]) -> Path:
    """The first of the files `choices` that a model has, with any of `extras` beside it."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    with _downloading(f"the tokenizer {repository}", "--tokenizer"):
        for choice in choices:
            try:
                path = Path(hf_hub_download(repository, choice))
            except LocalEntryNotFoundError:  # no connection, rather than no such file
                raise
            except EntryNotFoundError:
                continue
            for name in extras:
                with suppress(EntryNotFoundError):
                    hf_hub_download(repository, name)
            return path
        raise FileNotFoundError(f"it has no {' or '.join(choices)}")


def minimind_tokenizer() -> Path:
    """MiniMind's `tokenizer.json` at the pinned commit, checked and kept in our cache."""
    path = cache_folder("tokenizers/minimind") / "tokenizer.json"
    settings = path.with_name("tokenizer_config.json")
    if settings.is_file() and path.is_file() and _is_minimind(path.read_bytes()):
        return path

    from huggingface_hub import get_session

    with (
        FileLock(path.with_name("lock")),
        _downloading(f"MiniMind's tokenizer from {MINIMIND_URL}", "--tokenizer"),
    ):
        for target in (path, settings):
            response = get_session().get(f"{MINIMIND_URL}/{target.name}", timeout=30)
            response.raise_for_status()
            if target == path and not _is_minimind(response.content):
                raise ValueError("its checksum is wrong")
            with replacing(target) as file:
                file.write(response.content)
    return path


def _is_minimind(content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == MINIMIND_SHA256
