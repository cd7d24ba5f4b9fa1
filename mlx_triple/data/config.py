"""The data settings of a run. Nothing heavy is imported here, so that the commands can load it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from mlx_triple.errors import UserError

DATASETS = ("wikitext-2", "minimind")


@dataclass(frozen=True)
class DataConfig:
    data: list[str] = field(default_factory=list)  # files, folders or names; none means the built-in text
    val_data: list[str] = field(default_factory=list)
    encoding: str = "utf-8"
    mask_prompt: bool = False  # score only the replies of chats
    pack: bool = True  # False: one row a sample, cut or padded to the context
    val_fraction: float = 0.05  # held out when nothing else gives validation data

    def __post_init__(self) -> None:
        for name in ("data", "val_data"):
            given = getattr(self, name) or []
            entries = [given] if isinstance(given, str | Path) else given
            object.__setattr__(self, name, [str(entry) for entry in entries])
        if not 0 < self.val_fraction <= 0.5:
            raise UserError(f"--val-fraction must be above 0 and at most 0.5, not {self.val_fraction}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is no text encoding that Python knows") from None

    def resolved(self) -> "DataConfig":
        """The same settings with absolute paths, which mean the same from any working folder."""
        return replace(self, data=_absolute(self.data), val_data=_absolute(self.val_data))


def is_dataset_name(entry: str) -> bool:
    """Whether `entry` names a download. A file or folder of that name comes first."""
    return entry in DATASETS and not Path(entry).exists()


def _absolute(entries: list[str]) -> list[str]:
    return [e if not e or is_dataset_name(e) else str(Path(e).expanduser().absolute()) for e in entries]
