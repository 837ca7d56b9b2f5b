"""Compiles an ONNX model to C99, for one window at a time and with static memory."""
