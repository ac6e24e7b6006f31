"""The experiments of the KDA and DAT papers, as data, and the code that runs them."""

from keyfold.papers.reproduction import reproduce
from keyfold.papers.results import Reproduction

__all__ = ["Reproduction", "reproduce"]
