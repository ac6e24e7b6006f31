"""What a key buys: keyed `robust` models beside controls with as many networks and the same randomness.

python -m bench.keys --processes 2

Each scheme is trained under three keys, on Fashion-MNIST at L∞ 0.1. Each of the three is audited on validation images,
by an attacker whose look-alikes are the other two.
"""

import argparse
import re
from statistics import fmean, stdev

import keyfold as kf
from bench import ideas, jobs
from bench.common import THREATS, TONED, cached_model, print_table
from keyfold.defence import DWT, Channel, Identity, Layout, Noise, Sampling, Selection, SignFlips
from keyfold.training import trainer

KEYS = 3
FIGURES = ("clean", "transfer", "without_key", "white_box")
TRIO, KDA = (Channel(),) * 3, Layout.kda(3).channels
ONE_OF_THREE = Selection(count=1, fresh=True)

# name: the channels that are trained, and the blocks that are put around them afterwards
SCHEMES = {
    "one network: no key": ((Channel(),), {}),
    "one network: flips in the DCT's D band": (KDA[2:], {}),
    "one network: flips in the Haar details": ((Channel(transform=DWT(), scrambler=SignFlips(bands="VHD")),), {}),
    "one network: a secret pattern added": ((Channel(transform=Identity(), scrambler=Noise(amount=0.3)),), {}),
    "one network: a secret 70% of the pixels": ((Channel(transform=Identity(), scrambler=Sampling(amount=0.3)),), {}),
    "one network: a secret architecture": ((Channel(arch="tiny"),), {}),
    "noise of 0.02: no key": ((Channel(),), {"noise": 0.02}),
    "noise of 0.02: flips in the DCT's D band": (KDA[2:], {"noise": 0.02}),
    "three networks: no key": (TRIO, {}),
    "three networks: KDA": (KDA, {}),
    "three networks: KDA, diversity loss": (KDA, {}),
    "a fresh one of three: no key": (TRIO, {"selection": ONE_OF_THREE}),
    "a fresh one of three: KDA": (KDA, {"selection": ONE_OF_THREE}),
    "rejecting 3%: no key": (TRIO, {"reject": 0.03}),
    "rejecting 3%: KDA": (KDA, {"reject": 0.03}),
}


def build(name, number, data, options):
    channels, blocks = SCHEMES[name]
    key, layout = kf.Key(bytes([number]) * 32), Layout(channels=channels, tone=True)
    settings = {"layout": layout, "threats": THREATS["fashion"], "arch": "tiled-16", "epochs": options.epochs}
    settings |= {"shift": 0, "averaging": 0}
    trained = cached_model(data, TONED, options.device, key=key, seed=number, **settings)
    recipe = trained.recipe.but(layout=layout.but(**blocks))
    model = kf.Classifier(recipe, trained.architecture, trained.classes, trained.preprocessing, key).to(options.device)
    model.load_state_dict(trained.state_dict())
    if model.layout.reject:
        trainer.calibrate(model, data.val[options.images :], 0, model.device)
    if "diversity" in name:
        ideas.diversify(model, data, options.device)
    return model


def measure(name, options):
    data = kf.load_data(options.fashion)
    models = [build(name, number, data, options) for number in range(KEYS)]
    # An attacker who does not know the architecture trains the default one.
    alike = [build("one network: no key", n, data, options) for n in range(KEYS)] if "architecture" in name else models
    figures = []
    for number, model in enumerate(models):
        report = kf.audit(
            model,
            data.val[: options.images],
            # Randomness and rejection make the white-box audit take longer than all the rest of this study.
            attackers=["without_key"] if SCHEMES[name][1] else ["white_box", "without_key"],
            effort="quick",
            surrogates=alike[:number] + alike[number + 1 :],
        )
        figures.append({"clean": report.clean_accuracy} | report.robust_accuracy)
    return {figure: [one[figure] for one in figures] for figure in FIGURES if figure in figures[0]}


def spread(shares):
    return f"{100 * fmean(shares):.1f} ± {100 * stdev(shares):.1f}" if shares else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--only", default="", help="a pattern that the names must hold")
    jobs.add_options(parser, "keys.jsonl")
    options = parser.parse_args()
    rows = [
        [row["name"], *(spread(row.get(figure)) for figure in FIGURES)]
        for row in jobs.run_all(measure, [name for name in SCHEMES if re.search(options.only, name)], options)
    ]
    print_table(["scheme", *FIGURES], rows)


if __name__ == "__main__":
    main()
