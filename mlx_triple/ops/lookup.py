"""The phrase lookup after its search: each step, and its choice of path. Padding takes the plain path."""

from collections.abc import Sequence

import mlx.core as mx

from ..errors import UserError
from . import dispatch
from . import lookup_kernel as kernel
from . import lookup_plain as plain
from . import lookup_probes as probes
from .norm import Maybe
from .phrase import Matches
from .selfcheck import FusedOp


def advance(
    found: Matches, tokens: mx.array, history: Maybe, best: Maybe, mask: Maybe
) -> tuple[Matches, Maybe, mx.array]:
    """The matches with the `best` (B, 1, 3) of the step before in the last place, and the new state."""
    _check_batch(tokens, best)
    arguments = (found, tokens.astype(mx.int32), history, best)
    simple = mask is None and tokens.size
    matches, history, best = (
        dispatch.choose(ADVANCE)(*arguments) if simple else plain.advance(*arguments, mask)
    )
    return Matches(*matches), history, best


def evidence(
    log_probs: mx.array, tokens: mx.array, lengths: mx.array, state: Sequence[mx.array] | None, mask: Maybe
) -> tuple[mx.array, list[mx.array]]:
    """The network's surprise at each match's phrase, in nats, and the new state. It has no gradient.

    A phrase that the network expected recurs by chance, and one that it did not is a name or a quotation. The
    state is the last log-probabilities (B, V), and the surprises at the last tokens (B, LONGEST - 1, 1).
    """
    expected, surprises = state or (None, None)
    _check_batch(tokens, expected, surprises)
    if expected is not None and expected.shape[1] != log_probs.shape[2]:
        raise UserError("this cache belongs to a model with another vocabulary")
    log_probs, tokens, lengths = map(mx.stop_gradient, (log_probs, tokens.astype(mx.int32), lengths))
    arguments = (log_probs, tokens, lengths, expected, surprises)
    simple = mask is None and tokens.size
    found, *after = dispatch.choose(EVIDENCE)(*arguments) if simple else plain.evidence(*arguments, mask)
    return found, after


def weigh(
    log_probs: mx.array, of_hidden: mx.array, matches: Matches, evidence: mx.array, scorer: Sequence[mx.array]
) -> mx.array:
    """Each match's log-weight. Positions stand alone from here on, so any selection of them will do."""
    scorer = [weight.astype(of_hidden.dtype) for weight in scorer]
    path = dispatch.choose(WEIGH, of_hidden.dtype, len(scorer[1])) if evidence.size else plain.weigh
    return path(log_probs, of_hidden, *matches, evidence, *scorer)


def losses(
    logits: mx.array,
    targets: mx.array,
    log_probs: mx.array,
    of_hidden: mx.array,
    matches: Matches,
    evidence: mx.array,
    scorer: Sequence[mx.array],
) -> tuple[mx.array, mx.array]:
    """The mixture's loss at each target and the network's own, for k matches and no context.

    `log_probs` must be the log-softmax of `logits`.
    """
    scorer = [weight.astype(of_hidden.dtype) for weight in scorer]
    path = dispatch.choose(LOSSES, logits.dtype, of_hidden.dtype, len(scorer[1]))
    return path(logits, targets.astype(mx.int32), log_probs, of_hidden, *matches, evidence, *scorer)


def mix(log_probs: mx.array, following: mx.array, log_weights: mx.array, temp: Maybe) -> mx.array:
    """The mixture's log-probabilities or, with `temp`, its logits for a sampler at that temperature."""
    path = dispatch.choose(MIX, following.shape[-1]) if log_probs.size else plain.mix
    return path(log_probs, following, log_weights, None if temp is None else temp.astype(mx.float32))


def _check_batch(tokens: mx.array, *state: Maybe) -> None:
    if any(part is not None and len(part) != len(tokens) for part in state):
        raise UserError(f"this cache does not fit a batch of {len(tokens)}")


ADVANCE = FusedOp(
    "phrase_advance",
    kernels=[kernel.ADVANCE],
    fused=kernel.advance,
    plain=plain.advance,
    probes=lambda: [probes.advance(2, 5, resumed=False), probes.advance(2, 1, resumed=True)],
    typical=(),
    workload=lambda: probes.advance(32, 1, resumed=True, width=65_536),
)
EVIDENCE = FusedOp(
    "phrase_evidence",
    kernels=[kernel.EVIDENCE],
    fused=kernel.evidence,
    plain=plain.evidence,
    probes=lambda: [probes.evidence(2, 35, resumed=False), probes.evidence(2, 1, resumed=True)],
    typical=(),
    workload=lambda: probes.evidence(8, 512, resumed=False),
)
# mlx-lm's LoRA takes gradients through the logits. Our own training takes them through `losses`.
WEIGH = FusedOp(
    "phrase_weigh",
    kernels=[kernel.WEIGH],
    fused=dispatch.with_plain_gradient(kernel.weigh, plain.weigh),
    plain=plain.weigh,
    probes=lambda dtype, k: [probes.weigh(dtype, k, 5)],
    supports=lambda dtype, k: k <= kernel.LANES,
    typical=(mx.float32, 24),
    workload=lambda: probes.weigh(mx.float32, 24, 4096),
)
MIX = FusedOp(
    "phrase_mix",
    kernels=[kernel.MIX],
    fused=dispatch.with_plain_gradient(kernel.mix, plain.mix),
    plain=plain.mix,
    probes=lambda count: [probes.mix(count, 3, tempered) for tempered in (False, True)],
    supports=lambda count: count <= kernel.GROUP,
    typical=(24,),
    workload=lambda: probes.mix(24, 4096, False),
)
LOSSES = FusedOp(
    "phrase_losses",
    kernels=[kernel.LOSS, kernel.LOSS_BACK, kernel.GRADIENT],
    fused=kernel.losses,
    plain=plain.losses,
    probes=lambda *variant: [probes.losses(kernel.SPAN + 3, *variant)],
    supports=lambda logits_dtype, dtype, k: k <= kernel.LANES,
    typical=(mx.float32, mx.float32, 24),
    workload=lambda: probes.losses(4096, mx.float32, mx.float32, 24),
)
