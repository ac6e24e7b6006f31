"""Labelled images from files, the Hugging Face hub or Python, decoded once and split by content."""

from keyfold.data.dataset import Data, Split
from keyfold.data.load import load_data, load_test, read_images
from keyfold.data.preprocessing import Preprocessing

__all__ = ["Data", "Preprocessing", "Split", "load_data", "load_test", "read_images"]
