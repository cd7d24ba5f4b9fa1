"""Model folders: what `train` writes, and what mlx-lm and every other command read."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from .data.tokenizer import Tokenizer, load_tokenizer
from .errors import UserError
from .models.build import make_model
from .models.config import ModelConfig
from .models.triple import LanguageModel
from .support import storage

FORMAT_VERSION = 2
MODEL_TYPE = "mlx_triple"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
SHARDS = "model.safetensors.index.json"
MODEL_FILE = "mlx_triple_model.py"
MODEL_FILE_TEXT = "from mlx_triple.mlx_lm_model import Model, ModelArgs  # noqa: F401\n"
DEFAULT_PARENT = Path("runs")
# All that is fetched of a model on the Hub. Its code is not.
HUB_FILES = [CONFIG, "model*.safetensors", SHARDS, "tokenizer*.json", "chat_template.jinja"]

logger = logging.getLogger(__name__)


def locate(run: str | Path) -> Path:
    """The folder that `run` names. A Hub id, `owner/name` or `hub:owner/name`, is downloaded."""
    path, name = Path(run).expanduser(), str(run).removeprefix("hub:")
    # A mistyped path must not be sent to the Hub, so the owner may not be a local folder.
    local = path.exists() or path.parent.exists() or path.parent == DEFAULT_PARENT
    return path if local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) else _download(name)


@functools.cache
def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        # Another kind of model is refused before its gigabytes are fetched.
        folder = Path(hf_hub_download(name, CONFIG)).parent
        _check_config(storage.read_json(folder / CONFIG), Path(name))
        return Path(snapshot_download(name, revision=folder.name, allow_patterns=HUB_FILES))
    except UserError:
        raise
    except Exception as error:  # the Hub client and its HTTP library share no base class
        reason = " ".join(str(error).split()) or type(error).__name__
        raise UserError(
            f"{name} is not a run: there is no such folder, and the Hub did not give it ({reason})"
        ) from error


def load(path: str | Path) -> tuple[LanguageModel, Tokenizer]:
    """The model, in evaluation mode, and tokenizer of a folder. No code in the folder is executed."""
    folder = locate(path)
    model, tokenizer = load_model(folder), load_tokenizer(str(folder.absolute()))
    if tokenizer.vocab_size > model.config.vocab_size:
        raise UserError(
            f"{folder} is damaged: its tokenizer has {tokenizer.vocab_size:,} tokens and its model "
            f"{model.config.vocab_size:,}"
        )
    return model, tokenizer


def read_config(path: str | Path) -> dict[str, Any]:
    """The contents of a folder's config.json, once it is known to be a run that this version can open."""
    folder = locate(path)
    if folder.is_file():
        raise UserError(f"{folder} is not a run but a file: name the folder that holds it")
    if not folder.is_dir():
        raise UserError(f"{folder} is not a run: there is no such folder")
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not a run: it has no {CONFIG}")
    return _check_config(storage.read_json(folder / CONFIG), folder)


def _check_config(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    if config.get("model_type") != MODEL_TYPE:
        raise UserError(f"{folder} is not an mlx-triple run: its model_type is {config.get('model_type')!r}")
    version = config.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise UserError(f"{folder / CONFIG} is damaged: its format_version is {version!r}")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, which is newer than the {FORMAT_VERSION} that this "
            "mlx-triple reads. Upgrade mlx-triple."
        )
    return config


def model_config(path: str | Path) -> ModelConfig:
    """The shape of a folder's model, without reading its weights."""
    config = read_config(path)
    try:
        return ModelConfig.from_dict(config)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{Path(path) / CONFIG} is damaged: {error}") from None


def load_model(path: str | Path) -> LanguageModel:
    """The model of a run, of its `best` folder, or of what `mlx_lm.convert` made of one."""
    folder = locate(path)
    model = make_model(model_config(folder))
    files = _weight_files(folder)
    weights = {name: array for file in files for name, array in storage.read_arrays(file)[0].items()}
    set_weights(model, weights, folder, read_config(folder).get("quantization"))
    model.eval()
    return model


def _weight_files(folder: Path) -> list[Path]:
    """The one file of a run, or the shards that `mlx_lm.convert` listed. A stray copy is never among them."""
    found, wanted = {file.name for file in folder.glob("model*.safetensors")}, {WEIGHTS}
    if WEIGHTS not in found:
        if not (folder / SHARDS).is_file():
            raise UserError(f"{folder} has no weights: {WEIGHTS} is missing")
        wanted = {name for name in found if re.fullmatch(r"model-\d+-of-\d+\.safetensors", name)}
    for name in sorted(found - wanted):
        logger.warning("%s is ignored here, but mlx-lm would read it: move it out of %s.", name, folder)
    return [folder / name for name in sorted(wanted)]


def set_weights(
    model: LanguageModel,
    weights: dict[str, mx.array],
    folder: Path,
    quantization: dict[str, Any] | None = None,
) -> None:
    """Put the weights read from `folder` into `model`, which must match them in names and shapes."""
    try:
        if quantization:
            nn.quantize(
                model,
                quantization["group_size"],
                quantization["bits"],
                mode=quantization.get("mode", "affine"),
                class_predicate=lambda name, _: quantization.get(name, f"{name}.scales" in weights),
            )
        model.load_weights(list(weights.items()))
    except (KeyError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split()[:20])
        raise UserError(f"{folder} is damaged: its weights do not fit its {CONFIG} ({cause})") from None


def save_model(
    path: str | Path, model: LanguageModel, tokenizer: Tokenizer, seq_len: int | None = None
) -> None:
    """Write a folder that `load` and mlx-lm open. `seq_len` records the length that the model trained at."""
    folder = Path(path).expanduser()
    describe_model(folder, model.config, tokenizer, seq_len)
    save_weights(folder, model)


def describe_model(
    folder: Path,
    config: ModelConfig,
    tokenizer: Tokenizer,
    seq_len: int | None,
    version: int = FORMAT_VERSION,
) -> None:
    """Write the files of a model folder that training never changes."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(folder)
    (folder / MODEL_FILE).write_text(MODEL_FILE_TEXT)
    for file in folder.iterdir():
        storage.sync(file)
    header = {"format_version": version, "model_type": MODEL_TYPE, "model_file": MODEL_FILE}
    stops = tokenizer.stop_ids
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": list(stops) if stops[1:] else tokenizer.eos_id}
    storage.write_json(folder / CONFIG, header | config.to_dict() | ids | {"seq_len": seq_len})


def save_weights(folder: Path, model: LanguageModel) -> None:
    storage.write_arrays(folder / WEIGHTS, weights_of(model), {})


def weights_of(model: LanguageModel) -> dict[str, mx.array]:
    return dict(tree_flatten(model.parameters()))
