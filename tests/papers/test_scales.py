"""The published settings and figures."""

import re
from dataclasses import replace

import pytest
import torch

import keyfold as kf
from keyfold.data import Split
from keyfold.nets import ARCHITECTURES
from keyfold.papers import dat, kda, published
from keyfold.papers.lab import AttackSetup, Lab
from keyfold.papers.scales import dat_scales, kda_scales

GREY, COLOUR = (1, 28, 28), (3, 32, 32)


def paper_recipes():
    for shape in (GREY, COLOUR):
        scale = kda_scales(shape)["paper"]
        for family in (scale.carlini, *scale.deep):
            keyed = family.channel.but(layout=kf.defence.Layout.kda(1, aggregation=family.aggregation))
            yield pytest.param(shape, family.vanilla, id=f"kda-{keyed.arch}-vanilla")
            yield pytest.param(shape, keyed, id=f"kda-{keyed.arch}-channel")
        scale = dat_scales(shape)["paper"]
        for arch in (scale.local, scale.holdout, scale.target.arch):
            yield pytest.param(shape, scale.target.but(arch=arch), id=f"dat-{arch}")


def noise(shape, count=4):
    images = torch.rand(count, *shape, generator=torch.Generator().manual_seed(0))
    split = Split(images, torch.arange(count) % 2)
    return kf.Data(split, split, split, ("a", "b", "c"), kf.load_data((images, split.labels)).preprocessing)


@pytest.mark.parametrize(("shape", "recipe"), list(paper_recipes()))
def test_every_paper_scale_network_trains_and_is_attacked_for_a_few_steps(shape, recipe):
    data = noise(shape)
    model = kf.train(data, recipe, epochs=1, batch_size=2, seed=0, allow_chance=True)
    result = kf.attack(model, *data.test[:1], kf.Linf(0.5), kf.attacks.IFGSM(2, 0.01), stop_early=False, seed=0)
    assert model.predict(result.images).scores.isfinite().all()
    assert 0 < result.distance <= 0.0201


def test_the_paper_scale_runs_with_only_its_lengths_cut(tmp_path):
    data, scale = noise(GREY), kda_scales(GREY)["paper"].trained(epochs=1).limited(1).but(cw_steps=2, cw_searches=1)
    lab = Lab(data, "mnist", tmp_path, kf.Key.generate(), 0, torch.device("cpu"))
    assert next(kda.experiments(lab, scale)).sample.startswith("1 images, 2 targeted examples")
    model = lab.train("attacked vanilla", scale.carlini.vanilla)
    for ladder in dat.ladders(dat_scales(GREY)["paper"].but(cw_steps=2)).values():
        examples = ladder[max(ladder)]
        made = lab.attack(model, data.test, AttackSetup(kf.threats.parse_threat(examples.threat), examples.attack()))
        assert made.images.isfinite().all()


@pytest.mark.parametrize("scales", [kda_scales, dat_scales])
def test_a_network_and_a_length_can_be_set_for_every_model(scales):
    described = " ".join(scales(COLOUR)["paper"].trained(arch="wide", epochs=7).describe().values())
    assert set(re.findall(r"(\d+) epochs", described)) == {"7"}
    assert {name for name in ARCHITECTURES if name in described} == {"wide"}


def test_nine_targets_are_all_the_wrong_classes(sample, tmp_path):
    lab, labels = Lab(sample, None, tmp_path, kf.Key.generate(), 0, torch.device("cpu")), sample.test.labels[:20]
    assert (torch.cat([lab.wrong_classes(labels, 9), labels[:, None]], 1).sort().values == torch.arange(10)).all()
    assert set(lab.wrong_classes(torch.zeros(9, dtype=torch.long)).flatten().tolist()) == set(range(1, 10))


@pytest.mark.parametrize(
    ("table", "size", "place", "values"),
    [
        ("Table 1", 20, ("C&W L∞", "KDA 6"), [21.39]),
        ("Table 2", 12, ("PGD, to first success", "KDA 5"), [12.16, 11.29]),
        ("Table 3", 12, ("OnePixel, 3", "KDA 3"), [12.72, 10]),
        ("Table 4a", 4, ("OnePixel, 5", "Vanilla"), [79.02, 59.74]),
        ("Table 4b", 12, ("OnePixel, 1", "KDA 9"), [8.7, 7.7]),
        ("Table 5", 12, ("C&W L0", "KDA 7"), [24.33]),
        ("Table 6", 12, ("Original", "KDA 5"), [9.5, 9.7]),
        ("Table 7a", 6, ("C&W L0", "Mean MSE"), [4.55e-3]),
        ("Table 7b", 14, ("OnePixel, 1, on KDA", "Median MSE"), [3.43e-4, 3.22e-4]),
    ],
)
def test_published_figures_land_in_their_cells(table, size, place, values):
    networks = (published.CARLINI, published.VGG, published.RESNET)
    figures = published.kda_figures(table, "cifar10", networks)
    assert len(figures) == size and [one.value for one in figures[place]] == values
    assert not published.kda_figures(table, None, networks)


def test_a_data_set_is_recognised_only_when_it_is_whole(sample):
    def flat(count, brightness):
        return Split(torch.tensor(brightness).expand(count, *GREY), torch.arange(count) % 10)

    whole = replace(sample, train=flat(58_000, 0.0), test=flat(10_000, 33.79 / 255))
    assert published.recognise(whole) == "mnist"
    assert published.recognise(replace(whole, test=flat(10_000, 73.15 / 255))) == "fashion-mnist"
    assert published.recognise(replace(whole, test=flat(10_000, 0.17))) is None
    assert published.recognise(sample) is None
