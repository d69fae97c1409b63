// One stage of farthest point sampling. A workgroup owns one example, and a thread every
// WORKGROUP_SIZE-th of its points.
//
// The state is each point's distance from those picked, and then the picks. A distance is the bits of
// its square, and -1 once the point is picked itself.
//
// Parts: team

// A distance and its point.
alias Partial = vec2<i32>;

fn combine(a: Partial, b: Partial) -> Partial {
    return select(b, a, a.x > b.x || (a.x == b.x && a.y < b.y));
}

fn distance_between(a: u32, b: u32) -> i32 {
    var sum = 0.0;
    for (var dim = 0u; dim < params.dims; dim++) {
        let apart = load_point(a * params.dims + dim) - load_point(b * params.dims + dim);
        sum += apart * apart;
    }
    return i32(magnitude_bits(sum));
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let example = group_index(group);
    if example >= params.examples {
        return;
    }
    let first = u32(load_plan(example * PLAN));
    let end = first + u32(load_plan(example * PLAN + 1u));
    let picks = params.points + u32(load_plan(example * PLAN + 2u));
    let count = u32(load_plan(example * PLAN + 3u));
    let per_stage = u32(load_plan(example * PLAN + 5u));
    let done = min(min(params.stage, ceil_div(count, per_stage)) * per_stage, count);

    for (var at = first + thread; at < end; at += WORKGROUP_SIZE) {
        var length = i32(INFINITY_BITS);
        if params.stage > 0u {
            length = load_earlier(at);
        }
        set_state(at, length);
    }
    for (var turn = thread; turn < done; turn += WORKGROUP_SIZE) {
        set_state(picks + turn, load_earlier(picks + turn));
    }
    var picked = load_plan(example * PLAN + 4u);
    if done > 0u {
        picked = load_earlier(picks + done - 1u);
    }
    for (var turn = done; turn < min(done + per_stage, count); turn++) {
        if turn > 0u {
            var farthest = Partial(-2, 0);
            for (var at = first + thread; at < end; at += WORKGROUP_SIZE) {
                let length = select(min(state(at), distance_between(at, u32(picked))), -1, at == u32(picked));
                set_state(at, length);
                farthest = combine(farthest, Partial(length, i32(at)));
            }
            picked = team_combine(thread, farthest).y;
        }
        if thread == 0u {
            set_state(picks + turn, picked);
        }
    }
}
