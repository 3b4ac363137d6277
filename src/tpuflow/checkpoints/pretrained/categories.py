"""Lets a table model that goes on from a stored one learn categories which that never met."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuflow.core.schema import CATEGORIES, Preprocessing, source_of
from tpuflow.data.fitting import MAX_VOCABULARY
from tpuflow.models import catalogue


def weights_by_category(model: str) -> tuple[str, ...]:
    """Those with a row for each category. A model that names none cannot take more."""
    return getattr(catalogue.model_class(model), "BY_CATEGORY", ())


def grown(earlier: Preprocessing, learnt: Preprocessing) -> dict[str, Any]:
    """Return the earlier vocabularies and counts, each followed by what is new."""
    vocabularies, counts = list(earlier.vocabularies), list(earlier.category_counts)
    for at, (known, met) in enumerate(zip(earlier.vocabularies, learnt.vocabularies, strict=True)):
        rows = dict(zip(met, learnt.category_counts[at][1:], strict=True))
        new = sorted(rows.keys() - set(known), key=lambda it: (-rows[it], it))
        vocabularies[at] += (*new[: max(0, MAX_VOCABULARY - len(known))],)
        if counts:
            counts[at] += tuple(rows[it] for it in vocabularies[at][len(known) :])
    return {"vocabularies": tuple(vocabularies), "category_counts": tuple(counts)}


def unlearnt(model: Preprocessing, learnt: Preprocessing) -> list[str]:
    """The columns in which the data has categories that the model has no place for."""
    names = model.row.inputs[CATEGORIES].names if CATEGORIES in model.row.inputs else ()
    each = zip(names, model.vocabularies, learnt.vocabularies, strict=False)
    return sorted({source_of(name) for name, known, met in each if set(met) - set(known)})


def with_new_rows(earlier: Preprocessing, now: Preprocessing, weight: jax.Array) -> jax.Array:
    """They are zeros, since until now such a category has added nothing."""
    sizes = [1 + len(it) for it in now.vocabularies]  # the first is for a missing value
    starts = zip(np.cumsum([0, *sizes]), earlier.vocabularies, strict=False)
    places = np.concatenate([start + np.arange(1 + len(known)) for start, known in starts])
    return jnp.zeros((sum(sizes), *weight.shape[1:]), weight.dtype).at[places].set(weight)
