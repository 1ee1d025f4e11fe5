"""Defaults and file names that the commands must know without importing torch."""

DEFAULT_BASE = "facebook/dinov2-small"
MAX_REVIEWED = 240  # images on the review page
MAX_IMAGE_SIZE = 1024
MIN_GOOD_IMAGES = 8  # of a normal class
MAX_LABELS = 1000  # of a multi-label adapter
BACKENDS = ("auto", "torch", "onnxruntime", "openvino")
PRECISIONS = ("auto", "float32", "bfloat16")

CONFIG_NAME = "adapter_config.json"
PROCESSOR_NAME = "preprocessor_config.json"
STATE_NAME = "continual_state.safetensors"
INFERENCE_FILES = (CONFIG_NAME, "adapter_model.safetensors", PROCESSOR_NAME)
FINDINGS_LOGGER = "nhlora_hf.classifier.label_checks"  # the commands print its INFO messages
