"""Which classes are labeled in each part of a batch, whose tiles may come from different datasets."""

import math

import numpy as np

from kerbsight.data.loading.augmentation import BatchPlan
from kerbsight.structures.class_map import CLASS_MASK_STRIDE
from kerbsight.utils.arrays import Array


def render_class_masks(plan: BatchPlan, class_count: int) -> Array:
    """Return a (batch, rows, columns, class_count) mask with cells of CLASS_MASK_STRIDE pixels.

    It is False where a cell overlaps an image whose dataset does not label the class.
    """
    width, height = plan.size
    shape = (math.ceil(height / CLASS_MASK_STRIDE), math.ceil(width / CLASS_MASK_STRIDE), class_count)
    masks = np.ones((len(plan.flipped), *shape), bool)
    windows, is_flipped = plan.tiles.windows.copy(), plan.flipped[plan.tiles.batch_indices]
    windows[is_flipped, ::2] = width - windows[is_flipped, 2::-2]
    cells = (windows + np.repeat([0, CLASS_MASK_STRIDE - 1], 2)) // CLASS_MASK_STRIDE
    for batch_index, image_index, (left, top, right, bottom) in zip(
        plan.tiles.batch_indices, plan.tiles.image_indices, cells.tolist(), strict=True
    ):
        if labels := plan.images[image_index].unlabeled_classes:
            masks[batch_index, top:bottom, left:right][..., labels] = False
    return masks
