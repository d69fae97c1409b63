// A team is the TEAM_SIZE threads that work on one result, each as one member. With teams of one,
// which software adapters want, no barrier is left.
//
// Members are MEMBER_STEP threads apart: 1 where neighbours in memory belong to one result, and
// TEAMS where they belong to different ones. Either way neighbouring threads read neighbours.
//
// Needs the type `Partial` and `combine(Partial, Partial)`. One of the other team files adds
// `team_combine(thread, value)`, which gives every member the combination of all members' values.
// All threads must call that.

const TEAMS = WORKGROUP_SIZE / TEAM_SIZE;

var<workgroup> team_partials: array<Partial, WORKGROUP_SIZE>;

fn team_member(thread: u32) -> u32 {
    return thread / MEMBER_STEP % TEAM_SIZE;
}

fn team_in_group(thread: u32) -> u32 {
    return select(thread % TEAMS, thread / TEAM_SIZE, MEMBER_STEP == 1u);
}
