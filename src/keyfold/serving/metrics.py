"""The server's Prometheus metrics. They count work, and reveal nothing about classes, scores or clients."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    """The metrics of one server, in a `registry` of their own. `queued` tells how many images are waiting."""

    def __init__(self, queued: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("keyfold_requests", "Prediction requests, by status.", ["status"], registry=registry)
        self.images = Counter("keyfold_images", "Images answered, rejections included.", registry=registry)
        self.rejections = Counter("keyfold_rejections", "Images that the model declined.", registry=registry)
        self.seconds = Histogram("keyfold_request_seconds", "Time taken by answered requests.", registry=registry)
        self.batches = Histogram("keyfold_batch_images", "Images in a forward pass.", buckets=_SIZES, registry=registry)
        Gauge("keyfold_queue_images", "Images that wait for an answer.", registry=registry).set_function(queued)
        ProcessCollector(registry=registry)
