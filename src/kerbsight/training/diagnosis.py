"""What limited a finished training run, in plain words."""

from collections.abc import Mapping

MIN_STEP_COUNT = 200
CONVERGED_MAP = 90
"""A run that reaches this validation mAP was long enough, however few its steps."""
RISING_FRACTION = 0.1
"""A validation curve that gains this fraction of its final value in its last interval is still rising."""
OVERFITTING_GAP = 25
"""In mAP points, between training and validation images."""
MIN_OBJECT_COUNT = 50


def diagnose_run(
    step_count: int,
    validation_maps: list[float],
    training_map: float,
    restored_epoch: float | None,
    object_counts: Mapping[str, int],
) -> list[str]:
    """Return one message per finding. `object_counts` has each class's number of training objects."""
    messages = []
    previous_map, final_map = [0.0, 0.0, *validation_maps][-2:]
    if restored_epoch is not None:
        messages.append(
            f"Training made the model worse: validation mAP fell from {max(validation_maps):.1f} to "
            f"{final_map:.1f}, so the weights of epoch {restored_epoch:.1f} are kept. "
            "Lower train.lr, or train for less time."
        )
    elif training_map - final_map > OVERFITTING_GAP and step_count >= MIN_STEP_COUNT:
        messages.append(
            f"The model overfitted: mAP is {training_map:.0f} on a sample of training images and "
            f"{final_map:.0f} on one of validation images. More varied images will help more than more time."
        )
    elif step_count < MIN_STEP_COUNT and final_map < CONVERGED_MAP:
        messages.append(f"The run was too short: it took only {step_count} steps. Train for longer.")
    elif len(validation_maps) > 2 and final_map - previous_map > RISING_FRACTION * final_map:
        messages.append(
            f"The run was too short: validation mAP was still rising, from {previous_map:.1f} to "
            f"{final_map:.1f}. Train for longer."
        )
    if rare := [f"{name} ({count})" for name, count in object_counts.items() if count < MIN_OBJECT_COUNT]:
        messages.append(f"Too few labels: under {MIN_OBJECT_COUNT} training objects of {', '.join(rare)}.")
    return messages
