"""The attackers who can only ask the model questions."""

from torch import Tensor

from keyfold.attacks import Attack, HopSkipJump, OnePixel, RayS, SparseRS, Square
from keyfold.core.oracle import Access
from keyfold.evaluation.efforts import CARRIED
from keyfold.evaluation.runner import AuditShard
from keyfold.threats import Threat


def score_attack(threat: Threat, queries: int) -> Attack:
    """Return the attack on scores for the threat's norm. It spends its whole budget on an image that holds."""
    return (SparseRS if threat.norm == "l0" else Square)(queries=queries, give_up=False)


def label_attack(threat: Threat, queries: int) -> Attack:
    """Return the attack on labels for the threat's norm."""
    if threat.norm == "l0":
        return OnePixel(population=100, steps=queries // 100, queries=queries, labels_only=True)
    return RayS(queries=queries) if threat.norm == "linf" else HopSkipJump(queries=queries, give_up=False)


def query(trial: AuditShard, attacker: str) -> None:
    """Run `score_queries`, `label_queries`, or `without_key`: label queries that start from transferred examples."""
    scores = attacker == "score_queries"
    method = (score_attack if scores else label_attack)(trial.threat, trial.effort.queries)
    oracle = trial.oracle.limited(Access.SCORES if scores else Access.LABELS)
    start, via = (trial.ledgers["transfer"].examples, "from transfer") if attacker == "without_key" else (None, "")

    def run_stage(marks: Tensor) -> int:
        return trial.run_stage(attacker, method, marks, oracle, via, start=start)

    # What label queries broke counts for score queries too, but is tried again to learn at what cost.
    still_robust = trial.still_robust(attacker) if scores else trial.still_robust(*CARRIED[attacker])
    if "white_box" not in trial.ledgers:
        run_stage(still_robust)
        return
    # What resisted the white-box attacker is skipped, unless a sample of it falls.
    resisted = still_robust & (trial.ledgers["white_box"].fooled <= 0.5)
    checked = trial.checked(resisted)
    run_stage(still_robust & ~resisted | checked)
    if (trial.ledgers[attacker].fooled[checked] > 0.5).any():
        run_stage(resisted & ~checked)
        trial.doubts.update(queries_win=int((trial.ledgers[attacker].fooled[resisted] > 0.5).sum()))
