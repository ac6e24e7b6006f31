"""Draws docs/images/threats.png, from the root of the checkout: python scripts/threats_picture.py"""

import keyfold as kf
from keyfold.evaluation.report.html import styled

THREATS = ["linf:0.1", "l2:1", "l1:12", "l0:8", "patch:5", "spatial:30,3"]

data = kf.load_data("sample")
model = kf.train(data, "plain", arch="tiny", epochs=2, seed=0)
images, labels = data.test[data.test.labels == data.classes.index("Sneaker")][:1]
attacked = {threat: kf.attack(model, images, labels, threat, stop_early=False, seed=0).images for threat in THREATS}
with styled(8.4, 2.7) as figure:
    grid = figure.subplots(2, 1 + len(THREATS))
    for (above, below), (title, image) in zip(grid.T, ({"original": images / 255} | attacked).items(), strict=True):
        above.imshow(image[0, 0], cmap="gray", vmin=0, vmax=1)
        below.imshow((image - images / 255)[0, 0], cmap="RdBu_r", vmin=-0.5, vmax=0.5)
        above.set_title(title)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    grid[1, 0].set_ylabel("change")
    figure.savefig("docs/images/threats.png", dpi=100)
