// Folds many values in levels of 16, so that each meets only others of about its own size. In a
// running total the rounding errors would grow with the count. Compensated sums are no way out, since
// a compiler may reorder them away.
//
// Needs the type `Partial`, `identity()` and `combine(Partial, Partial)`.

// Each level has the values since the next one last took them over.
struct Cascade {
    first: Partial,
    second: Partial,
    third: Partial,
    fourth: Partial,
    count: u32,
}

fn empty_cascade() -> Cascade {
    return Cascade(identity(), identity(), identity(), identity(), 0u);
}

fn add_to(cascade: ptr<function, Cascade>, value: Partial) {
    (*cascade).first = combine((*cascade).first, value);
    (*cascade).count++;
    if ((*cascade).count & 0xfu) == 0u {
        (*cascade).second = combine((*cascade).second, (*cascade).first);
        (*cascade).first = identity();
        if ((*cascade).count & 0xffu) == 0u {
            (*cascade).third = combine((*cascade).third, (*cascade).second);
            (*cascade).second = identity();
            if ((*cascade).count & 0xfffu) == 0u {
                (*cascade).fourth = combine((*cascade).fourth, (*cascade).third);
                (*cascade).third = identity();
            }
        }
    }
}

fn total_of(cascade: Cascade) -> Partial {
    return combine(cascade.fourth, combine(cascade.third, combine(cascade.second, cascade.first)));
}
