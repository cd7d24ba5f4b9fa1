"""A copy of a run that needs only mlx-lm, and holds nothing of its training but figures."""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path

from .. import runs
from ..errors import UserError
from ..support import storage
from . import bundle, card

CARD = "README.md"
FILES = (runs.CONFIG, runs.WEIGHTS, runs.MODEL_FILE, "tokenizer.json", "tokenizer_config.json", CARD)


def export(
    run: str | Path, out: str | Path | None = None, *, push: str | None = None, public: bool = False
) -> str | None:
    """Write the folder `out`, upload it as the Hub's model `push`, or both. Gives the upload's address."""
    if out is None and push is None:
        raise UserError("give --out DIR, --push OWNER/NAME or both")
    if push is None and public:
        raise UserError("--public needs --push")
    if push is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", push, re.ASCII):
        raise UserError(f"--push takes a Hub id such as you/my-model; got {push!r}")
    target = None if out is None else Path(out).expanduser().absolute()
    if target and target.exists() and not _replaceable(target):
        raise UserError(f"{out} exists, and is neither an empty folder nor an export; choose another --out")
    source = runs.locate(run)
    with tempfile.TemporaryDirectory() as draft:
        _write(source, Path(draft), push or (target.name if target else ""))
        if target:
            target.mkdir(parents=True, exist_ok=True)
            for name in FILES:
                with Path(draft, name).open("rb") as made, storage.replacing(target / name) as file:
                    shutil.copyfileobj(made, file)
        return None if push is None else _push(Path(draft), push, public)


def _replaceable(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    names = {file.name for file in folder.iterdir() if not file.name.startswith(".")}
    return not names or (names == set(FILES) and bundle.is_bundle(folder / runs.MODEL_FILE))


def _write(source: Path, folder: Path, name: str) -> None:
    model, tokenizer = runs.load(source)
    config = runs.read_config(source) | {"model_file": runs.MODEL_FILE}
    storage.write_json(folder / runs.CONFIG, config)
    runs.save_weights(folder, model)
    tokenizer.save(folder)
    (folder / runs.MODEL_FILE).write_text(bundle.model_file(), encoding="utf-8")
    (folder / CARD).write_text(card.model_card(source, name, model.config, tokenizer), encoding="utf-8")


def _push(folder: Path, name: str, public: bool) -> str:
    from huggingface_hub import CommitOperationAdd, HfApi

    hub = HfApi()
    try:
        address = hub.create_repo(name, private=not public, exist_ok=True)
        # A repository that was there before keeps its visibility.
        if hub.model_info(name).private == public:
            raise UserError(
                f"{name} exists and is private; make it public on the Hub, or leave out --public"
                if public
                else f"{name} exists and is public; add --public to upload there"
            )
        files = [CommitOperationAdd(file, folder / file) for file in FILES]
        hub.create_commit(name, files, commit_message="Upload with mlx-triple")
    except UserError:
        raise
    except Exception as error:  # the Hub client and its HTTP library share no base class
        reason = " ".join(str(error).split()) or type(error).__name__
        raise UserError(f"could not upload to {name} ({reason}); `hf auth login` signs in") from error
    return str(address)
