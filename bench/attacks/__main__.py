"""Each attack beside the peers that have it: time, passes, peak memory and strength.

Strength is the robust accuracy under a budget, and otherwise the median distance. Lower is stronger.
"""

import argparse
import logging
import warnings

from bench import jobs
from bench.attacks.cases import cases
from bench.attacks.measure import OURS, Job, case_of, measure, memory
from bench.attacks.networks import SETTINGS
from bench.attacks.tables import print_comparison
from bench.common import print_table
from keyfold.core import passes

_ONE_AT_A_TIME = 10
_USUAL_BATCH = 200


def comparisons(options):
    """Yield the jobs. Ours runs once for each number of images that a peer takes."""
    for model in options.models:
        usual = [name for name in cases(0, 0) if SETTINGS[model].recipe.name == "plain" or "pgd" in name]
        for name in options.attacks or usual:
            if name == "memory":
                continue
            case = case_of(model, name)
            peers = [peer for peer in case.peers if not options.peers or peer.name in options.peers]
            for batch in options.batches:
                scale = max(1, batch // _USUAL_BATCH)
                count = min(_ONE_AT_A_TIME if batch == 1 else batch, case.most * scale)
                counts = {peer.name: min(count, peer.most) for peer in peers}
                for images in sorted({count, *counts.values()}, reverse=True):
                    yield Job(model, name, batch, OURS, images)
                    yield from (Job(model, name, batch, peer, images) for peer in counts if counts[peer] == images)


def results_of(work, wanted, options):
    """Return the row of each job that has one, measuring those that were not measured before."""
    layout = "channels-last" if options.channels_last else "default"
    variants = {OURS: f"{layout}-float32"} if options.float32 else {}
    named = {" ".join(map(str, (options.device, variants.get(job.contender, layout), *job))): job for job in wanted}
    rows = jobs.run_all(lambda name, options: work(named[name], options), list(named), options)
    for name in named.keys() - {row["name"] for row in rows}:
        print(f"Failed, and left out: {name}")
    return {named[row["name"]]: row for row in rows}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.attacks", description=__doc__)
    jobs.add_options(parser, "attacks.jsonl")
    parser.add_argument("--models", nargs="+", choices=SETTINGS, default=list(SETTINGS)[:-1])
    parser.add_argument(
        "--attacks",
        nargs="+",
        choices=[*cases(0, 0), "memory"],
        help="by default all, but on a robust network only PGD and APGD",
    )
    parser.add_argument("--batches", nargs="+", type=int, default=[_USUAL_BATCH], help="such as 1 200 2000")
    parser.add_argument("--peers", nargs="+", choices=["adv-lib", "Foolbox", "torchattacks", "AutoAttack", "ART"])
    parser.add_argument("--channels-last", action="store_true", help="hand everyone channels-last weights")
    parser.add_argument("--float32", action="store_true", help="run ours as on hardware without bfloat16")
    options = parser.parse_args()
    if options.processes != 1:
        parser.error("timings need the machine to themselves: leave out --processes")
    if options.float32:
        passes.has_fast_bfloat16 = lambda _: False
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    if results := results_of(measure, comparisons(options), options):
        print_comparison(results)
    if "memory" in (options.attacks or ["memory"]):
        model = options.models[0]
        wanted = [Job(model, name, count, OURS, count) for name in ("pgd", "fmn", "square") for count in (500, 5000)]
        rows = results_of(memory, wanted, options)
        table = [[model, job.case, job.images, f"{row['peak'] / 1e6:.0f}"] for job, row in rows.items()]
        print_table(["network", "attack", "images", "peak MB beyond inputs and outputs"], table)


main()
