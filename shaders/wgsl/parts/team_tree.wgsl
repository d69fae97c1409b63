// Combines a team's values in pairs, with a barrier for each level.

fn team_combine(thread: u32, value: Partial) -> Partial {
    if TEAM_SIZE == 1u {
        return value;
    }
    let member = team_member(thread);
    workgroupBarrier();
    team_partials[thread] = value;
    for (var reach = TEAM_SIZE / 2u; reach > 0u; reach /= 2u) {
        workgroupBarrier();
        if member < reach {
            team_partials[thread] = combine(team_partials[thread], team_partials[thread + reach * MEMBER_STEP]);
        }
    }
    workgroupBarrier();
    return team_partials[thread - member * MEMBER_STEP];
}
