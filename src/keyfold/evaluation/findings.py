"""What a reader should know before trusting the figures, in plain words."""

from collections.abc import Mapping, Sequence

from keyfold.core.oracle import VERDICT_DRAWS
from keyfold.evaluation.model_info import ModelInfo
from keyfold.evaluation.report import Finding

ENOUGH_IMAGES = 400  # With so many, the 95% interval of a figure is within 5 points.

_SIGNS = {
    "dead_gradients": "Gradients were zero, NaN or incomplete on {count} of the images, so the model masks them.",
    "unbounded": "With no limit on the change, a gradient attack still failed on {count} of the images tried. "
    "That is a sign of masked gradients, not of robustness.",
    "rough_gradients": "Smoothed or straight-through gradients did clearly better than the model's own on {count} of "
    "the images tried, so its own gradients are misleading.",
    "queries_win": "Query attacks broke {count} of the images that had resisted gradient attacks, "
    "so gradients alone would overrate this model.",
    "transfer_wins": "Transferred examples broke {count} of the images that had resisted the white-box attacks. "
    "They count in the white-box figure, which may still be too high: try the thorough effort.",
    "extra_attacks": "Your own attacks broke {count} of the images that had resisted the audit's.",
}


def findings(info: ModelInfo, signs: Mapping[str, int], escalations: Sequence[int]) -> list[Finding]:
    """Return the findings, given how many images showed each sign of masking, and how many each escalation broke."""
    found = {kind: text.format(count=signs[kind]) for kind, text in _SIGNS.items() if signs.get(kind)}
    if escalations:
        found["escalated"] = (
            "The audit escalated to straight-through and smoothed gradients and to random search, "
            f"which broke {sum(escalations)} more. An attack made for this model could break more still."
        )
    if info.traits.randomised:
        found["randomised"] = (
            f"The model is randomised. Gradients were averaged, and each figure is the mean of {VERDICT_DRAWS} fresh "
            "draws. An attacker can resubmit an image, so the worst of those draws stands beside it."
        )
    if info.traits.outputs != "logits" and info.traits.gradient != "none":
        shown = {"squashed": "scores that can saturate"}.get(info.traits.outputs, info.traits.outputs)
        found["softmax"] = f"The model returns {shown}, not logits. It was attacked through the logits behind them."
    if info.traits.batch_dependent:
        found["batch_dependent"] = (
            "The model's answer for an image depends on the others in its batch, so each image was run alone. "
            "In larger batches it may answer otherwise."
        )
    if (count := len(info.data.test)) < ENOUGH_IMAGES:
        found["few_images"] = (
            f"With only {count} images, a figure can be off by {min(100, 98 / count**0.5):.0f} points. "
            f"Audit {ENOUGH_IMAGES} or more before you rely on it."
        )
    found |= info.data.findings
    if info.copyable:
        found["seeded"] = (
            "The model has no key and was trained with a chosen seed, so anyone who guesses the seed can retrain it "
            "exactly. Its white-box breaks therefore count under transfer too."
        )
    if info.unlabelled:
        found["unlabelled"] = (
            "The images have no labels, so the model's own predictions are used instead. "
            "The figures say how often its answer stays the same, not how often it is right."
        )
    return [Finding(kind=kind, text=text) for kind, text in found.items()]
