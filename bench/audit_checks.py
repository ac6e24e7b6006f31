"""Can the audit be flattered, and does it scale? Masked models, and ten times the images.

python -m bench.audit_checks
"""

import argparse
import re

import torch

import keyfold as kf
from bench import jobs
from bench.common import UNDEFENDED, UNTONED, cached_model, timed, with_peak_memory

MASKS = {
    "unmasked": lambda model: model,
    "input rounded to 8 bits": lambda model: lambda images: model((images * 255).round() / 255),
    "logits times 1,000": lambda model: lambda images: 1000 * model(images),
    "rough gradients": lambda model: lambda images: model(images + 0.002 * (5000 * images).sin()),
    "noise of 0.02 added": lambda model: lambda images: model(images + 0.02 * torch.randn_like(images)),
}
NAMES = [*MASKS, "1000 images", "10000 images"]


def measure(name, options):
    data, device = kf.load_data(options.fashion), options.device
    if name in MASKS:
        model = MASKS[name](cached_model(data, UNDEFENDED, device, arch="tiny", epochs=2))
        report = kf.audit(model, data.test[: options.images], kf.Linf(0.05), attackers=["white_box"])
        return (
            {"clean": report.clean_accuracy} | report.robust_accuracy | {"findings": [f.kind for f in report.findings]}
        )
    model = cached_model(data, UNTONED, device, arch="tiny", epochs=2, threats="linf:0.1")
    kf.audit(model, data, limit=100, attackers=["white_box"])
    (report, seconds), peak = with_peak_memory(
        lambda: timed(lambda: kf.audit(model, data, limit=int(name.split()[0]), attackers=["white_box"]), device),
        device,
    )
    return report.robust_accuracy | {"seconds": round(seconds, 1), "added MiB": peak >> 20}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--only", default="", help="a pattern that the names must hold")
    jobs.add_options(parser, "audit_checks.jsonl")
    options = parser.parse_args()
    for row in jobs.run_all(measure, [name for name in NAMES if re.search(options.only, name)], options):
        print(row)


if __name__ == "__main__":
    main()
