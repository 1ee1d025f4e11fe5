"""What `inspect` tells of an adapter."""

import logging
from typing import Any

from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.learning.state import class_counts
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.state import StateUnreachableError

logger = logging.getLogger(__name__)


def inspection(adapter: Adapter) -> dict[str, Any]:
    config = adapter.config
    tasks: list[dict[str, Any]] = []
    try:
        if config.state_source.get() is None:
            logger.warning("the tasks are left out, because the adapter has no %s", STATE_NAME)
        else:
            tasks = list(adapter.state.log)
    except StateUnreachableError as error:
        logger.warning("the tasks are left out: %s", error)
    return {
        "base_model": config.base_model_name_or_path,
        "fingerprint": config.fingerprint,
        "multi_label": config.multi_label,
        "normal_class": config.normal_class,
        "classes": dict(zip(config.classes, config.class_ids, strict=True)),
        "images": class_counts(adapter) if tasks else {},
        "shared_rank": config.shared_rank,
        "slot_ranks": config.slot_ranks,
        "tasks": tasks,
    }
