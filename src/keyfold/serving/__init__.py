"""Deployment: an HTTP server that shows only decisions (`app`, `server`), and ONNX files (`export`)."""
