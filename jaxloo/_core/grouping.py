"""Groups of unequal size, as a few rectangular arrays."""

import numpy as np

_SIZE_RATIO = 3  # sizes within this factor share a stack, which bounds both the padding and the code compiled


def padded_groups(labels: np.ndarray, items: np.ndarray, padding: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Stacks of groups of like size: each stack's labels (groups,) and items (groups, size)."""
    order = np.argsort(labels, kind="stable")
    names, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    classes = np.floor(np.log(sizes.max(initial=1) / sizes) / np.log(_SIZE_RATIO))
    stacks = []
    for size_class in np.unique(classes):
        alike = classes == size_class
        offsets = np.arange(sizes[alike].max())
        members = items[order].take(starts[alike, None] + offsets, mode="clip")
        stacks.append(
            (names[alike].astype(np.int32), np.where(offsets < sizes[alike, None], members, padding).astype(np.int32))
        )
    return stacks
