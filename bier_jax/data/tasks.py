"""Which images are ranked against which."""

import dataclasses

import numpy as np

from bier_jax.data.records import Role
from bier_jax.errors import UserError

GALLERY_DRAWS = 10
_LISTS = {"small": Role.SMALL, "medium": Role.MEDIUM, "large": Role.LARGE}


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """Indices into the records. With no gallery, each query is ranked against the other queries."""

    queries: np.ndarray
    gallery: np.ndarray | None

    @property
    def rows(self) -> np.ndarray:
        """The records that it uses, in order."""
        return np.union1d(self.queries, self.queries if self.gallery is None else self.gallery)


def first_in_group(labels: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """For each image, the index of the first of its class and group; its own if it has no group."""
    own = np.arange(len(labels))
    if groups is None:
        return own
    classes, names = (np.unique(column, return_inverse=True)[1] for column in (labels, groups))
    _, first, pair = np.unique(classes * len(own) + names, return_index=True, return_inverse=True)
    return np.where(groups == "", own, first[pair])


def task_for(
    part: Role, labels: np.ndarray, roles: np.ndarray, *, groups: np.ndarray | None = None
) -> Task:
    """The task made of the images that have the role `part`."""
    name = str(part.name).lower()
    members = np.flatnonzero(roles & int(part))
    sides = roles[members] & int(Role.QUERY | Role.GALLERY)
    is_query, is_gallery = sides != Role.GALLERY, sides != Role.QUERY
    _, classes, sizes = np.unique(labels[members], return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise UserError(f"The {name} images have {len(sizes)} class. Scoring needs at least 2.")
    has_match = sizes[classes] > 1
    # An image alone in its class is never a query, so it may be marked as gallery only.
    if is_gallery.all() and is_query.any() and is_query[has_match].all():
        task = Task(members, None)
    elif (is_query & is_gallery).any():
        raise UserError(
            f"Some {name} images are both query and gallery, and others only one of the two. "
            "Mark each as either query or gallery, or all as both."
        )
    else:
        task = Task(members[is_query], members[is_gallery])
    of_class = np.bincount(classes[is_gallery], minlength=len(sizes))[classes]
    if not (of_class > is_gallery)[is_query].any():
        raise UserError(
            f"No {name} query has another image of its class to find. "
            "Give scored classes two images or more, in both query and gallery if those are marked."
        )
    firsts = first_in_group(labels, groups)[members]
    of_group = np.bincount(firsts[is_gallery], minlength=len(labels))[firsts]
    if not (of_class > of_group)[is_query].any():
        raise UserError(
            f"No {name} query has an image of its class to find outside its own group. Give "
            "scored classes two groups or more, or if the groups are not near copies, such as "
            "one clip's frames, rename their column."
        )
    return task


def final_tasks(
    labels: np.ndarray, roles: np.ndarray, *, groups: np.ndarray | None = None
) -> dict[str, tuple[Task, ...]]:
    """The named test tasks, headline first. The scores of a tuple's tasks are averaged."""
    tasks: dict[str, tuple[Task, ...]] = {}
    for name, role in _LISTS.items():
        if (roles & int(role)).any():
            members = task_for(role, labels, roles).queries
            tasks[f"{name}_all_others"] = (Task(members, None),)
            tasks[f"{name}_one_per_class"] = _one_per_class(members, labels)
    return tasks or {"test": (task_for(Role.TEST, labels, roles, groups=groups),)}


def _one_per_class(members: np.ndarray, labels: np.ndarray) -> tuple[Task, ...]:
    """Draws of one gallery image for each class, the same for every run."""
    draws = []
    for draw in range(GALLERY_DRAWS):
        shuffled = np.random.default_rng(draw).permutation(members)
        gallery = np.sort(shuffled[np.unique(labels[shuffled], return_index=True)[1]])
        draws.append(Task(np.setdiff1d(members, gallery), gallery))
    return tuple(draws)


def repeats(keys: np.ndarray) -> np.ndarray:
    """How many times each key has come before."""
    order = np.argsort(keys, kind="stable")
    return np.argsort(order) - np.searchsorted(keys[order], keys)
