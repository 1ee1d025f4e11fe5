"""`Trainer`'s progress bar, once for each task."""

from typing import Any

from transformers import ProgressCallback

from nhlora_hf.methods.interface import last_task
from nhlora_hf.methods.open_task import method_of


class TaskProgress(ProgressCallback):
    """Shows the loss in the bar. Its terms go to `report_to`, or to the terminal with `disable_tqdm`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state, control, **kwargs)
        if self.training_bar is not None:
            self.training_bar.set_description(f"task {last_task(method_of(kwargs['model'])) + 1}")

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        loss = logs.get("loss", logs.get("train_loss"))
        if loss is None:
            super().on_log(args, state, control, logs, **kwargs)
        elif self.training_bar is not None:
            self.training_bar.set_postfix(loss=loss)
