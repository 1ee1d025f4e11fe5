"""What `inspect` tells of an adapter."""

import logging
from typing import Any

from nhlora_hf.methods.nhlora.state import read_state
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.state import StateUnreachableError

logger = logging.getLogger(__name__)


def inspection(adapter: Adapter) -> dict[str, Any]:
    config = adapter.config
    try:
        state = read_state(adapter)
    except StateUnreachableError as error:
        logger.warning("the tasks are left out: %s", error)
        tasks, images = [], {}
    else:
        tasks, images = state.log, dict.fromkeys(config.classes, 0)
        for name, count in zip(config.row_names, state.statistics.counts.tolist(), strict=True):
            images[name] += round(count)
    return {
        "base_model": config.base_model_name_or_path,
        "fingerprint": config.fingerprint,
        "classes": dict(zip(config.classes, config.class_ids, strict=True)),
        "images": images,
        "shared_rank": config.shared_rank,
        "slot_ranks": config.slot_ranks,
        "tasks": tasks,
    }
