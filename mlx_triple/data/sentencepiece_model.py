"""A SentencePiece model as a `tokenizer.json` with the same ids."""

import json
import re
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from ..errors import UserError
from .vocabulary import SPACE_MARK, Definition


def convert(content: bytes) -> tuple[Definition, dict[str, Any]]:
    """The definition and settings that the bytes of a `.model` file stand for."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    spec, kinds = proto.trainer_spec, proto.SentencePiece
    if not proto.pieces:
        raise ValueError("it has no pieces")
    if spec.model_type not in (spec.UNIGRAM, spec.BPE, spec.CHAR) or spec.treat_whitespace_as_suffix:
        raise UserError("SentencePiece word models and whitespace as a suffix are not supported")

    def pieces(*wanted: int) -> list[str]:
        return [piece.piece for piece in proto.pieces if piece.type in wanted]

    symbols, specials = pieces(kinds.USER_DEFINED), pieces(kinds.CONTROL, kinds.UNKNOWN)
    engine = tokenizers.Tokenizer(_model(proto, whole_words=bool(symbols)))
    engine.normalizer = _normalizer(proto.normalizer_spec)

    splits = []
    if symbols:
        pattern = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        splits.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    # Where no piece spans two words, splitting them changes no id and lets the library cache each word.
    word_start = f"(?<=[^{SPACE_MARK}]){SPACE_MARK}"
    if not any(re.search(word_start, piece) for piece in pieces(kinds.NORMAL, kinds.USER_DEFINED)):
        splits.append(pre_tokenizers.Split(Regex(word_start), "merged_with_next"))
    engine.pre_tokenizer = pre_tokenizers.Sequence(splits)

    # mlx-lm recognises exactly these steps, and then streams text in linear time. A step that strips the
    # dummy prefix would also strip the space that a continuation begins with.
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    engine.decoder = decoders.Sequence(steps)
    engine.add_special_tokens(specials)

    roles = {"bos_token": spec.bos_piece, "eos_token": spec.eos_piece, "pad_token": spec.pad_piece}
    return json.loads(engine.to_str()), {role: piece for role, piece in roles.items() if piece in specials}


def _model(proto: Any, whole_words: bool) -> models.Model:
    spec, kinds = proto.trainer_spec, proto.SentencePiece
    unknown = next(index for index, piece in enumerate(proto.pieces) if piece.type == kinds.UNKNOWN)
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram(
            [(piece.piece, piece.score) for piece in proto.pieces], unknown, spec.byte_fallback
        )
    # SentencePiece joins whichever neighbours make the best piece, so every way to halve a piece is a merge.
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == kinds.NORMAL}
    merges = [
        (piece[:middle], piece[middle:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for middle in range(1, len(piece))
        if piece[:middle] in scores and piece[middle:] in scores
    ]
    return models.BPE(
        {piece.piece: index for index, piece in enumerate(proto.pieces)},
        merges,
        unk_token=proto.pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=whole_words,  # no merges lead to a user-defined symbol
    )


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE_MARK))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE_MARK)])
