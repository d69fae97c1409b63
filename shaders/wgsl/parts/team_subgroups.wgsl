// Combines the values of a team that is the whole workgroup, through `subgroup_combine(Partial)`.
//
// Every subgroup goes over all the values by itself. It counts its own lanes, so nothing depends on
// its width, on its being full, or on which threads it has.

fn team_combine(thread: u32, value: Partial) -> Partial {
    workgroupBarrier();
    team_partials[thread] = value;
    workgroupBarrier();
    let lanes = subgroupAdd(1u);
    let lane = subgroupExclusiveAdd(1u);
    var folded = team_partials[lane];
    for (var at = lane + lanes; at < WORKGROUP_SIZE; at += lanes) {
        folded = combine(folded, team_partials[at]);
    }
    return subgroup_combine(folded);
}
