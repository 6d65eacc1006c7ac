"""The switches by which dependencies would report their use, or look for updates."""

import os
import sys

OFF = {
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_XET_TELEMETRY_ENABLED": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",  # JAX, on a Cloud TPU
}

# These read the environment once, as they are imported.
_READ_ONCE = {
    "flwr.supercore.telemetry": ("FLWR_TELEMETRY_ENABLED", "0"),
    "huggingface_hub.constants": ("HF_HUB_DISABLE_TELEMETRY", True),
}


def turn_off() -> None:
    """For this process and those that it starts, whatever the environment said."""
    os.environ.update(OFF)
    for module, (name, value) in _READ_ONCE.items():
        if module in sys.modules:
            setattr(sys.modules[module], name, value)
    if "onnxruntime" in sys.modules:
        sys.modules["onnxruntime"].disable_telemetry_events()
