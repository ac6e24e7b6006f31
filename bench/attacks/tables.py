"""From rows of results to the ratio against the fastest peer of equal strength."""

import math
import statistics

from bench.attacks.measure import OURS, case_of
from bench.common import print_table


def _strength(row, count, bounded):
    """Return, for the first `count` images, the robust accuracy or the median distance of those classified rightly."""
    distances = row["distances"][:count]
    if bounded:
        return distances.count(math.inf) / count
    return statistics.median([distance for distance in distances if distance] or [0])


def _as_strong(row, other, count, bounded):
    own, theirs = (_strength(one, count, bounded) for one in (row, other))
    return own <= (theirs + 0.005 + 1e-9 if bounded else theirs * 1.02)


def _written(row, count, bounded):
    return format(_strength(row, count, bounded), ".1%" if bounded else ".4g")


def _ratio(peer, ours):
    return peer["seconds"] / (ours["seconds"] - ours["check"])


def print_comparison(results):
    """Print every row of `results` (by `Job`), then one line for each case."""
    details, verdicts = [], []
    for group in dict.fromkeys(job[:3] for job in results):
        rows = {job: row for job, row in results.items() if job[:3] == group}
        case = case_of(*group[:2])
        bounded = case.threat.budget is not None
        ours = {job.images: row for job, row in rows.items() if job.contender == OURS}
        peers = {job: row for job, row in rows.items() if job.contender != OURS and job.images in ours}
        for job, row in rows.items():
            passes = f"{row['forwards']:.0f} + {row['backwards']:.0f}"
            cost = f"{row['seconds']:.3g}", passes, f"{row['peak'] / 1e6:.0f}"
            ratio = f"{_ratio(row, ours[job.images]):.1f}x" if job in peers else ""
            details.append([*job, row["size"], *cost, _written(row, job.images, bounded), ratio])
        if peers:
            verdicts.append([*group, *_verdict(case, ours, peers, bounded)])
        elif ours and not case.peers:
            count, row = max(ours.items())
            inside = f"{row['inside'] / row['seconds']:.0%} inside the model"
            verdicts.append([*group, count, _written(row, count, bounded), "", "", inside, ""])
    costs = "a call", "seconds", "forward + backward", "peak MB", "strength", "peer / ours"
    print_table(["network", "attack", "batch", "library", "images", *costs], details)
    compared = "images", "our strength", "weaker than", "fastest equal peer", "speed-up", "over any peer"
    print_table(["network", "attack", "batch", *compared], verdicts)


def _verdict(case, ours, peers, bounded):
    # A peer is never ruled out by one that ran on fewer images.
    equal = [
        job
        for job, row in peers.items()
        if all(_as_strong(row, peers[other], job.images, bounded) for other in peers if other.images >= job.images)
    ]
    ratios = {job: _ratio(row, ours[job.images]) for job, row in peers.items()}
    fastest = min(equal, key=ratios.get)
    stronger = [
        job.contender for job, row in peers.items() if not _as_strong(ours[job.images], row, job.images, bounded)
    ]
    return (
        fastest.images,
        _written(ours[fastest.images], fastest.images, bounded),
        ", ".join(stronger) or "none",
        f"{fastest.contender}, {_written(peers[fastest], fastest.images, bounded)}",
        f"{ratios[fastest]:.1f}x",
        f"{min(ratios.values()):.1f}x",
    )
