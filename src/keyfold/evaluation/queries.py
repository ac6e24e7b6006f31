"""The attackers who can only ask the model questions."""

from torch import Tensor

from keyfold.attacks import Attack, HopSkipJump, OnePixel, RayS, SparseRS, Square
from keyfold.core.oracle import Access
from keyfold.core.threats import Threat
from keyfold.evaluation.efforts import CARRIED
from keyfold.evaluation.trial import Trial


def score_attack(threat: Threat, queries: int) -> Attack:
    """Return the attack on scores for the threat's norm. It spends its whole budget on an image that holds."""
    return (SparseRS if threat.norm == "l0" else Square)(queries=queries, give_up=False)


def label_attack(threat: Threat, queries: int) -> Attack:
    """Return the attack on labels for the threat's norm."""
    if threat.norm == "l0":
        return OnePixel(population=100, steps=queries // 100, queries=queries, labels_only=True)
    return RayS(queries=queries) if threat.norm == "linf" else HopSkipJump(queries=queries, give_up=False)


def query(trial: Trial, attacker: str) -> None:
    """Run `score_queries`, `label_queries`, or `without_key`: label queries that start from transferred examples."""
    scores = attacker == "score_queries"
    method = (score_attack if scores else label_attack)(trial.threat, trial.effort.queries)
    oracle = trial.oracle.limited(Access.SCORES if scores else Access.LABELS)
    start, via = (trial.ledgers["transfer"].examples, "from transfer") if attacker == "without_key" else (None, "")

    def strike(marks: Tensor) -> int:
        return trial.strike(attacker, method, marks, oracle, via, start=start)

    # What label queries broke counts for score queries too, but is tried again to learn at what cost.
    standing = trial.standing(attacker) if scores else trial.standing(*CARRIED[attacker])
    if "white_box" not in trial.ledgers:
        strike(standing)
        return
    # What resisted the white-box attacker is skipped, unless a sample of it falls.
    resisted = standing & (trial.ledgers["white_box"].fooled <= 0.5)
    checked = trial.checked(resisted)
    strike(standing & ~resisted | checked)
    if (trial.ledgers[attacker].fooled[checked] > 0.5).any():
        strike(resisted & ~checked)
        trial.doubts.update(queries_win=int((trial.ledgers[attacker].fooled[resisted] > 0.5).sum()))
