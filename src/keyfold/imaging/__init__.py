"""The steps from an open image file to 8-bit pixels. Nothing here imports torch, so decoding workers start quickly."""
