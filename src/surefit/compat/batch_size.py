"""From a batch that other tools count for each rank, to ours over all ranks."""

import math

from surefit.compat.merged_settings import OVERRIDE, Claim, Ledger
from surefit.config import DEFAULT_BATCH_SIZE, Config
from surefit.config.errors import STAND_IN
from surefit.distributed.placement import launched
from surefit.launcher.topology import local_processes
from surefit.training.run_folder import RunFolder

# The facts that it follows from.
WHOLE, MICRO, ACCUMULATION = "the batch", "the micro-batch", "the accumulation"
PACKED = "packing"  # the batch counts rows of data.max_length tokens
IN_ANSWERS = "counting answers"  # and not the prompts that they answer
SHARING = ("tensor parallelism", "context parallelism")  # each is the number of ranks that work on the same rows


def ranks_of(config: Config) -> int:
    placement = launched(config.parallel)
    return placement.size if placement else local_processes(config) * config.parallel.machines


def settle_batch(ledger: Ledger) -> None:
    whole, factors = ledger.held(WHOLE), [claim for fact in (MICRO, ACCUMULATION) if (claim := ledger.held(fact))]
    if ledger.first_wins and len(factors) == 2 and factors[0].file != factors[1].file:
        other = factors.pop()
        ledger.set_aside(other, f"{factors[0].name} is all that a rank takes in a step", warns=other.value > 1)
    if ours := next(
        (held for key in ("size", "tokens") if (held := ledger.held(f"train.batch_{key}")) and held.value), None
    ):
        _compare(ledger, ours, whole, factors)
        _ranks_with_own_rows(ledger, None)
    elif whole or factors:
        _set(ledger, *_worked_out(ledger, whole, factors))


def _compare(ledger: Ledger, ours: Claim, whole: Claim | None, factors: list[Claim]) -> None:
    """Beside a batch of ours, factors are hints, unless no number of ranks could make it of them."""
    size = ledger.config.train.batch_size
    if whole and size != whole.value:
        ledger.disagree(ours.name, ours, whole)
    for factor in factors:
        ledger.set_aside(factor, f"{ours.name} is given, and train.micro_batch_tokens cuts a step")
    is_free = whole or ours.place.startswith(OVERRIDE)
    if factors and size and not is_free and size % math.prod(factor.value for factor in factors):
        ledger.disagree(ours.name, ours, _together(factors))


def _worked_out(ledger: Ledger, whole: Claim | None, factors: list[Claim]) -> tuple[Claim, str]:
    config, micro = ledger.config, ledger.held(MICRO)
    began_on = RunFolder(config.output).first_ranks() if config.output != STAND_IN else None
    every_rank, per_rank = began_on or ranks_of(config), math.prod(factor.value for factor in factors)
    ranks = _ranks_with_own_rows(ledger, every_rank)
    if whole:
        are_its_own = not micro or micro.file == whole.file or micro.name == MICRO  # the last is a tool's default
        is_restated = not ledger.first_wins and all(
            any(claim.file == whole.file for claim in claims)
            for fact in (MICRO, ACCUMULATION)
            if (claims := ledger.claims(fact))
        )
        are_its_own &= not (micro and micro.file == whole.file) or is_restated or ledger.first_wins
        if are_its_own or is_restated or per_rank * ranks == whole.value:
            for factor in (*ledger.claims(MICRO), *ledger.claims(ACCUMULATION)):
                ledger.set_aside(factor, f"{whole.name} is the batch, and train.micro_batch_tokens cuts a step")
            return whole, whole.name
        theirs = _together(factors)
        written = f"{theirs.written}, which on {_counted(ranks)} is {per_rank * ranks}"
        ledger.disagree("train.batch_size", theirs._replace(written=written), whole)
    terms = [f"{factor.name} {factor.value}" for factor in factors]
    of_all = f" with rows of their own among {every_rank}" * (ranks != every_rank)
    terms.append(_counted(ranks) + of_all + ", on which the run began" * (every_rank != ranks_of(config)))
    if not micro:
        size = math.ceil(DEFAULT_BATCH_SIZE / (per_rank * ranks)) * per_rank * ranks
        return factors[0].giving(size), f"the least multiple of {' x '.join(terms)} from {DEFAULT_BATCH_SIZE} up"
    return micro.giving(per_rank * ranks), " x ".join(terms)


def _ranks_with_own_rows(ledger: Ledger, ranks: int | None) -> int:
    """Count ranks that would share their rows once. With no `ranks`, the batch does not depend on them."""
    shared = {feature: claim for feature in SHARING if (claim := ledger.held(feature))}
    group = math.prod(claim.value for claim in shared.values())
    for feature, claim in shared.items():
        if ranks and ranks % group:
            hint = f"its batch is that of a multiple of {group} ranks, and there are {ranks}"
            ledger.lacks(claim, feature, f"{hint}: give parallel.processes or train.batch_size, or remove it")
        else:
            ledger.lacks(claim, feature, "", stops=False)
    return max(1, (ranks or 1) // group)


def _set(ledger: Ledger, batch: Claim, how: str) -> None:
    config, key = ledger.config, "train.batch_size"
    if packed := ledger.held(PACKED):
        if not isinstance(length := config.data.max_length, int):
            ledger.lacks(packed, "a packed batch of no stated length", "give data.max_length, or train.batch_tokens")
            return
        key, batch = "train.batch_tokens", batch.giving(batch.value * length)
        how += f" x data.max_length {length}, since {packed.said}"
    elif (answers := ledger.held(IN_ANSWERS)) and (group := config.objective.answers_per_prompt) > 1:
        if batch.value % group:
            feature = f"a step of {batch.value} answers ({how}) in groups of {group}"
            ledger.lacks(answers, feature, "make the batch a multiple of the group, or give train.batch_size=PROMPTS")
        batch, how = batch.giving(max(1, batch.value // group)), f"{how}, over objective.group_size {group}"
    ledger.draft.put(tuple(key.split(".")), batch.value, batch.place)
    ledger.worked_out.append(f"{key} is {batch.value}: {how}")


def _together(factors: list[Claim]) -> Claim:
    first, *others = factors
    return first._replace(written=" and ".join([str(first.written), *(other.said for other in others)]))


def _counted(ranks: int) -> str:
    return f"{ranks} rank" + "s" * (ranks != 1)
