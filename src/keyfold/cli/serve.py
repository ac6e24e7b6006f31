"""`keyfold serve`."""

import gc
import signal
import sys
from contextlib import suppress
from typing import Annotated, Any

from typer import Context, Option

import keyfold as kf
from keyfold.cli import options


def _limit(text: str, default: str) -> Any:
    return Option(help=text, show_default=default, rich_help_panel="Limits")


def serve(
    context: Context,
    model: options.BundleArgument,
    host: Annotated[str, Option(help="Any address but loopback needs a token in $KEYFOLD_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    scores: Annotated[bool, Option("--scores", help="Show logits too, which makes attacks far cheaper.")] = False,
    proxies: Annotated[
        list[str] | None,
        Option("--proxy", metavar="ADDRESS", help="Trust X-Forwarded-For from this address or network. May repeat."),
    ] = None,
    rate_limit: Annotated[float | None, _limit("Images a second for each client; 0 for no limit.", "100")] = None,
    max_images: Annotated[int | None, _limit("Images in a request.", "256")] = None,
    max_bytes: Annotated[int | None, _limit("Bytes in a request.", "16 MiB")] = None,
    max_pixels: Annotated[int | None, _limit("Pixels in all files of a request.", "50 million")] = None,
    max_queue: Annotated[int | None, _limit("Images that wait for an answer.", "1,024")] = None,
    key: options.KeyFile = None,
    device: options.Device = None,
    arch: options.ArchAgain = None,
) -> None:
    """Answer HTTP requests with the model's labels, and with nothing else that it computes."""
    import torch

    from keyfold.models.protocol import PREDICT, checked_token
    from keyfold.serving.app import create_app
    from keyfold.serving.limits import Limits
    from keyfold.serving.server import listen, server_for, url_of

    limits = Limits(**options.given_for(Limits, context))
    with listen(host, port, has_token=checked_token() is not None) as listener, suppress(KeyboardInterrupt):
        app = create_app(kf.load(model, key, arch=arch, device=device), limits, scores=scores)
        server, url = server_for(app, proxies or ()), url_of(listener)
        # The event loop needs a core of its own.
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
        # Otherwise the garbage collector stalls every request while it scans PyTorch's many objects.
        gc.freeze()
        # uvicorn raises the signal again after its orderly shutdown, which is no failure.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(url, flush=True)
        shown = "labels and scores" if scores else "labels only"
        print(f"Serving {shown}. Try: curl -F files=@photo.png {url}{PREDICT}, or open {url}/docs", file=sys.stderr)
        server.run([listener])
