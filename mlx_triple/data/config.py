"""The data settings of a run. Nothing heavy is imported here, so that the commands can load it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import UserError
from ..support.fields import check_fields

DATASETS = ("wikitext-2", "minimind", "minimind-sft")


@dataclass(frozen=True)
class DataConfig:
    data: list[str] = field(
        default_factory=list,
        metadata={
            "help": "Files, folders, globs, hub:owner/name, wikitext-2, minimind or minimind-sft. "
            "Default: built-in text."
        },
    )
    val_data: list[str] = field(
        default_factory=list, metadata={"help": "Validation data; repeatable. Default: a share of --data."}
    )
    val_fraction: float = field(default=0.05, metadata={"help": "Share held out without --val-data."})
    encoding: str = field(default="utf-8", metadata={"help": "Encoding of the text files."})
    text_field: str | None = field(
        default=None, metadata={"help": "The column or field that holds the text, if that is ambiguous."}
    )
    mask_prompt: bool | None = field(
        default=None, metadata={"help": "Score only the replies of chats. On unless --no-mask-prompt."}
    )
    pack: bool = field(
        default=True, metadata={"help": "Fill windows with documents, instead of one padded row a sample."}
    )
    # How files are chosen, read and split. It is no flag: 1 lets a run of format 1 resume on its own tokens.
    version: int = 2

    def __post_init__(self) -> None:
        for name in ("data", "val_data"):
            given = getattr(self, name) or []
            entries = [given] if isinstance(given, str | Path) else given
            if not isinstance(entries, list | tuple) or not all(isinstance(e, str | Path) for e in entries):
                raise UserError(f"{name} must be a path or a list of paths, not {given!r}")
            object.__setattr__(self, name, [str(entry) for entry in entries])
        check_fields(self)
        if self.val_fraction > 0.5:
            raise UserError(f"val_fraction must be at most 0.5, not {self.val_fraction}")
        if self.val_fraction < 1e-6 and self.version > 1:
            raise UserError(f"val_fraction must be at least 1e-6, not {self.val_fraction}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is no text encoding that Python knows") from None

    @property
    def replies_only(self) -> bool:
        """Whether any chats in the data are scored on their replies alone."""
        return self.mask_prompt is not False

    def resolved(self) -> "DataConfig":
        """The same settings with absolute paths, which mean the same from any working folder."""
        return replace(self, data=_absolute(self.data), val_data=_absolute(self.val_data))


def dataset_name(entry: str) -> str | None:
    """The download that `entry` names. A file or folder comes first, unless the name follows `hub:`."""
    name = entry.removeprefix("hub:")
    return name if (name in DATASETS or name != entry) and not Path(entry).exists() else None


def _absolute(entries: list[str]) -> list[str]:
    # A bare name would come to mean the run itself after `--data minimind --out minimind`.
    return [
        f"hub:{name}" if (name := dataset_name(entry)) else entry and str(Path(entry).expanduser().absolute())
        for entry in entries
    ]
