"""What is compared: each attack, and its peers with matching settings."""

import math
from dataclasses import dataclass

from bench.attacks.peers import Peer, adv_lib, art, autoattack, foolbox, torchattacks
from keyfold import attacks
from keyfold.threats import L0, L2, Linf, Threat


@dataclass(frozen=True)
class Case:
    """One attack in one norm, on `most` images at most."""

    method: attacks.Attack
    threat: Threat
    peers: tuple[Peer, ...] = ()
    most: float = math.inf


def cases(linf: float, l2: float) -> dict[str, Case]:
    """Return the cases by name, for the given L∞ and L2 budgets."""
    return _bounded(linf, l2) | _minimal() | _queries(linf, l2)


def _bounded(linf: float, l2: float) -> dict[str, Case]:
    def pgd(norm: str, budget: float, share: float = 0.1) -> tuple[Peer, ...]:
        size, wide = budget * share, norm == "Linf"
        return (
            *([adv_lib("pgd_linf", ε=budget, steps=40, absolute_step_size=size)] if wide else []),
            foolbox(f"{norm}PGD", budget, steps=40, abs_stepsize=size),
            torchattacks("PGD" if wide else "PGDL2", eps=budget, alpha=size, steps=40),
            art("ProjectedGradientDescent", **_art(norm, budget), eps_step=size, max_iter=40, num_random_init=1),
        )

    def apgd(norm: str, budget: float) -> tuple[Peer, ...]:
        once = {"eps_step": 2 * budget, "nb_random_init": 1, "loss_type": "cross_entropy"}
        return (
            adv_lib("apgd", eps=budget, norm=_art(norm, budget)["norm"], loss_function="ce"),
            torchattacks("APGD", norm=norm, eps=budget, steps=100),
            autoattack("APGDAttack", norm=norm, eps=budget),
            art("AutoProjectedGradientDescent", **_art(norm, budget), **once, most=50),
        )

    fgsm = (
        foolbox("FGSM", linf),
        torchattacks("FGSM", eps=linf),
        art("FastGradientMethod", eps=linf),
    )
    ifgsm = (
        foolbox("LinfBasicIterativeAttack", linf, abs_stepsize=linf / 8),
        torchattacks("BIM", eps=linf, alpha=linf / 8),
        art("BasicIterativeMethod", eps=linf, eps_step=linf / 8, max_iter=10),
    )
    targeted = (
        adv_lib("apgd_targeted", eps=linf, norm=math.inf),
        torchattacks("APGDT", eps=linf, steps=100),
        autoattack("APGDAttack_targeted", eps=linf),
    )
    return {
        "fgsm": Case(attacks.FGSM(), Linf(linf), fgsm),
        "ifgsm": Case(attacks.IFGSM(), Linf(linf), ifgsm),
        "pgd-linf": Case(attacks.PGD(step_size=linf / 10), Linf(linf), pgd("Linf", linf)),
        # Our falling step size, against the quarter of the budget that torchattacks' defaults use.
        "pgd-default": Case(attacks.PGD(), Linf(linf), pgd("Linf", linf, 0.25)),
        "pgd-l2": Case(attacks.PGD(step_size=l2 / 10), L2(l2), pgd("L2", l2)),
        "pgd-l0": Case(attacks.PGD(), L0(3), most=100),
        "apgd-linf": Case(attacks.APGD(), Linf(linf), apgd("Linf", linf)),
        "apgd-l2": Case(attacks.APGD(), L2(l2), apgd("L2", l2)),
        "apgd-dlr": Case(attacks.APGD(loss="dlr"), Linf(linf), targeted, most=50),
    }


def _minimal() -> dict[str, Case]:
    def fmn(kind: str, norm: float, size: float) -> tuple[Peer, ...]:
        return adv_lib("fmn", norm=norm, steps=100, α_init=size), foolbox(kind, max_stepsize=size)

    deepfool_l2 = (
        adv_lib("df", steps=50),
        foolbox("L2DeepFoolAttack", most=20),
        torchattacks("DeepFool", most=20),
        art("DeepFool", max_iter=50, epsilon=0.02, most=20),
    )
    deepfool_linf = adv_lib("df", steps=50, norm=math.inf), foolbox("LinfDeepFoolAttack", most=20)
    # From their default constant of 0.001, five searches end before the peers reach a useful one.
    carlini_l2 = (
        adv_lib("carlini_wagner_l2", binary_search_steps=5, max_iterations=100, **_CARLINI),
        foolbox("L2CarliniWagnerAttack", binary_search_steps=5, steps=100, initial_const=1, stepsize=0.05, most=50),
        torchattacks("CW", steps=500, lr=0.05, most=50),
        art("CarliniL2Method", binary_search_steps=5, **_CARLINI, most=10),
    )
    carlini_linf = (
        adv_lib("carlini_wagner_linf", max_iterations=100, initial_const=0.01),
        art("CarliniLInfMethod", max_iter=100, initial_const=0.01, most=3),
    )
    carlini_l0 = (art("CarliniL0Method", binary_search_steps=5, **_CARLINI),)
    return {
        "deepfool-l2": Case(attacks.DeepFool(), L2(), deepfool_l2),
        "deepfool-linf": Case(attacks.DeepFool(), Linf(), deepfool_linf),
        "fmn-l2": Case(attacks.FMN(), L2(), fmn("L2FMNAttack", 2, 1)),
        "fmn-linf": Case(attacks.FMN(), Linf(), fmn("LInfFMNAttack", math.inf, 10)),
        "fmn-l0": Case(attacks.FMN(), L0(), fmn("L0FMNAttack", 0, 10)),
        "ddn": Case(attacks.FMN(), L2(), (adv_lib("ddn", levels=None), foolbox("DDNAttack"))),
        "cw-l2": Case(attacks.CarliniWagner(), L2(), carlini_l2),
        "cw-linf": Case(attacks.CarliniWagner(), Linf(), carlini_linf, most=20),
        "cw-l0": Case(attacks.CarliniWagner(), L0(), carlini_l0, most=10),
    }


def _queries(linf: float, l2: float) -> dict[str, Case]:
    def square(norm: str, budget: float) -> tuple[Peer, ...]:
        return (
            torchattacks("Square", norm=norm, eps=budget, n_queries=1000),
            autoattack("SquareAttack", norm=norm, eps=budget, n_queries=1000),
            art("SquareAttack", **_art(norm, budget), max_iter=1000, most=10),
        )

    one_pixel = (
        torchattacks("OnePixel", pixels=3, popsize=400, steps=10),
        art("PixelAttack", th=3, max_iter=10, most=5),
    )
    # Nine steps cost the peers a little over 2,000 queries an image. Ours gets half of that to match their distance.
    hop_skip_jump = foolbox("HopSkipJumpAttack", steps=9), art("HopSkipJump", max_iter=9, most=10)
    return {
        "square-linf": Case(attacks.Square(queries=1000), Linf(linf), square("Linf", linf), most=100),
        "square-l2": Case(attacks.Square(queries=1000), L2(l2), square("L2", l2), most=100),
        "onepixel": Case(attacks.OnePixel(), L0(3), one_pixel, most=20),
        "hopskipjump": Case(attacks.HopSkipJump(queries=1000), L2(), hop_skip_jump, most=20),
        "sparse-rs": Case(attacks.SparseRS(queries=200), L0(3), most=100),
        "rays": Case(attacks.RayS(queries=200), Linf(), most=100),
    }


_CARLINI = {"initial_const": 1.0, "learning_rate": 0.05}


def _art(norm: str, budget: float) -> dict[str, float]:
    return {"norm": math.inf if norm == "Linf" else 2, "eps": budget}
