//! Plans of random programs, checked by simulation.

use super::{Bounds, Means, paged, timeline::operands, unpaged};
use crate::{
    DType, RngState,
    ir::{
        graph::Input,
        plan::{Place, Plan, Step},
        program::{Access, Buffer, Dispatch, Epilogue, Kernel, Program, Role, Source, Store, View},
    },
};

const MOVING: Means = Means { work_per_byte: 0, has_host: false };

fn input(is_computed: bool) -> Role {
    Role::Input(Input { index: 0, shard: 0, is_computed, is_pinned: false })
}

fn add_buffer(program: &mut Program, bytes: u64, role: Role) -> usize {
    program.buffers.push(Buffer { bytes, role });
    program.buffers.len() - 1
}

fn add_dispatch(program: &mut Program, reads: &[usize], write: usize) {
    let access = |buffer: usize| {
        let view = View::dense(program.buffers[buffer].bytes as usize / 4);
        Access { buffer, dtype: DType::F32, view }
    };
    let mut epilogue = Epilogue::default();
    for &buffer in reads {
        epilogue.expr.push(DType::F32, Source::Load(access(buffer)));
    }
    epilogue.stores.push(Store::new(0, access(write)));
    program.dispatches.push(Dispatch { kernel: Kernel::Elementwise { count: 1 }, epilogue });
}

/// Some of its dispatches update a buffer in place.
fn random_program(seed: u64, dispatches: usize) -> Program {
    let mut random = RngState { seed, draws: 0 };
    let mut below = |bound: usize| (random.next_u64() % bound as u64) as usize;
    let mut program = Program::default();
    for _ in 0..dispatches {
        let count = program.buffers.len();
        let mut reads = Vec::new();
        for _ in 0..below(4).min(count) {
            let reach = [4, count][below(2)].min(count);
            reads.push(count - 1 - below(reach));
        }
        if count == 0 || below(2) == 0 {
            reads.push(add_buffer(
                &mut program,
                256 * (1 + below(50) as u64),
                input(below(2) == 0),
            ));
        }
        let write = match reads.first() {
            Some(&read) if below(5) == 0 && program.buffers[read].role != input(false) => read,
            _ => {
                let role = if below(10) == 0 { Role::Output } else { Role::Temporary };
                add_buffer(&mut program, 256 * (1 + below(30) as u64), role)
            }
        };
        add_dispatch(&mut program, &reads, write);
        // Like an optimizer's update, it also overwrites some state of its own.
        if program.buffers[write].role != Role::Temporary && below(2) == 0 {
            let bytes = program.buffers[write].bytes;
            let (state, count) = (add_buffer(&mut program, bytes, input(true)), bytes as usize / 4);
            let to = Access { buffer: state, dtype: DType::F32, view: View::dense(count) };
            let last = program.dispatches.last_mut().unwrap();
            last.kernel = Kernel::Elementwise { count };
            last.epilogue.expr.push(DType::F32, Source::Load(to.clone()));
            last.epilogue.stores.push(Store::new(0, to));
        }
    }
    program
}

/// Data is a buffer's number and the last dispatch that wrote to it. Every dispatch must find the
/// data that it would find in the program's own order, and all that outlasts the run must be kept.
/// So no slot is given away, and no host copy dropped, while something still needs it.
fn simulate(program: &Program, plan: &Plan) {
    type Data = Option<(usize, Option<usize>)>;
    let at_start = |buffer| program.input(buffer).map(|_| (buffer, None));
    let mut latest: Vec<Data> = (0..program.buffers.len()).map(at_start).collect();
    let (mut own, mut host, mut wanted) = (latest.clone(), latest.clone(), Vec::new());
    for (index, dispatch) in program.dispatches.iter().enumerate() {
        wanted.push(dispatch.reads().iter().map(|&it| latest[it]).collect::<Vec<_>>());
        dispatch.writes().for_each(|it| latest[it] = Some((it, Some(index))));
    }

    let (mut slots, mut places) = (vec![None; plan.slots.len()], plan.places.clone());
    let mut has_run = vec![false; wanted.len()];
    let data = |place: Place, buffer: usize, own: &[Data], slots: &[Data]| match place {
        Place::Slot(slot) => slots[slot],
        _ => own[buffer].filter(|_| place == Place::Resident),
    };
    for step in &plan.steps {
        match *step {
            Step::Upload { buffer, slot, is_last, .. } => {
                (slots[slot], places[buffer]) = (host[buffer], Place::Slot(slot));
                host[buffer].take_if(|_| is_last);
            }
            Step::Reserve { buffer, slot } => places[buffer] = Place::Slot(slot),
            Step::Download(buffer) => host[buffer] = data(places[buffer], buffer, &own, &slots),
            Step::Discard(buffer) => host[buffer] = None,
            Step::OnHost(index) => {
                let dispatch = &program.dispatches[index];
                assert_eq!(
                    dispatch.reads().iter().map(|&it| host[it]).collect::<Vec<_>>(),
                    wanted[index]
                );
                dispatch.writes().for_each(|it| host[it] = Some((it, Some(index))));
                has_run[index] = true;
            }
            Step::Dispatch(index) => {
                let dispatch = &program.dispatches[index];
                let found =
                    dispatch.reads().into_iter().map(|it| data(places[it], it, &own, &slots));
                assert_eq!(found.collect::<Vec<_>>(), wanted[index]);
                let mut taken = Vec::new();
                for (buffer, writes) in operands(dispatch) {
                    let mut target = &mut own[buffer];
                    if let Place::Slot(slot) = places[buffer] {
                        assert!(
                            program.buffers[buffer].bytes <= plan.slots[slot]
                                && !taken.contains(&slot)
                        );
                        taken.push(slot);
                        target = &mut slots[slot];
                    }
                    *target = if writes { Some((buffer, Some(index))) } else { *target };
                }
                has_run[index] = true;
            }
        }
    }
    assert!(!has_run.contains(&false));
    let mut bytes: u64 = plan.slots.iter().sum();
    for (id, buffer) in program.buffers.iter().enumerate().filter(|it| it.1.role != Role::Temporary)
    {
        let is_resident = places[id] == Place::Resident;
        assert_eq!(if is_resident { own[id] } else { host[id] }, latest[id]);
        bytes += if is_resident { buffer.bytes } else { 0 };
    }
    assert_eq!(bytes, plan.bytes);
}

#[test]
fn plans_fit_their_room_and_lose_no_data() {
    let (mut repeats, mut on_host) = (0, 0);
    for seed in 0..300 {
        let program = random_program(seed, 60);
        let whole = unpaged(&program);
        assert!(!whole.is_paged);
        simulate(&program, &whole);
        let least = paged(&program, 0, MOVING).unwrap_err().bytes;
        assert_eq!(paged(&program, least - 1, MOVING).unwrap_err().bytes, least);
        for (share, work_per_byte) in [(0, 0), (1, 9), (2, 0), (3, 99), (4, 9), (7, 9), (8, 0)] {
            let room = least + whole.bytes.saturating_sub(least) * share / 8;
            let plan = paged(&program, room, Means { work_per_byte, has_host: true }).unwrap();
            assert!(plan.bytes <= room);
            simulate(&program, &plan);
            let hosted = plan.steps.iter().filter(|it| matches!(it, Step::OnHost(_))).count();
            repeats += plan.steps.iter().filter_map(Step::dispatch).count() + hosted - 60;
            on_host += hosted;
        }
    }
    assert!(repeats > 0 && on_host > 0);
}

#[test]
fn a_chain_of_layers_moves_only_what_does_not_fit() {
    const WEIGHT: u64 = 1 << 20;
    let mut program = Program::default();
    let mut activation = add_buffer(&mut program, 256, input(true));
    for _ in 0..100 {
        let weight = add_buffer(&mut program, WEIGHT, input(false));
        let next = add_buffer(&mut program, 256, Role::Temporary);
        add_dispatch(&mut program, &[activation, weight], next);
        activation = next;
    }
    let room = 32 * WEIGHT + 4 * 256;
    let plan = paged(&program, room, MOVING).unwrap();
    // Two slots take turns, so that one is filled while the other is read.
    let mut slots = plan.slots.clone();
    slots.sort();
    assert_eq!(slots, [256, 256, WEIGHT, WEIGHT]);
    assert_eq!((plan.uploads, plan.downloads), (70 * WEIGHT, 0));
    let Bounds { least, lru } = Bounds::of(&program, room);
    assert_eq!((least.div_ceil(WEIGHT), lru / WEIGHT), (68, 100));
}

#[test]
fn plans_move_no_more_than_lru() {
    let mut worst = 0f64;
    for seed in 0..100 {
        let mut program = random_program(seed, 300);
        program.buffers.iter_mut().for_each(|it| it.bytes *= 1024);
        let (least, whole) =
            (paged(&program, 0, MOVING).unwrap_err().bytes, unpaged(&program).bytes);
        for share in [2, 4, 8, 16] {
            let room = (whole / share).max(2 * least);
            let (plan, Bounds { lru, .. }) =
                (paged(&program, room, MOVING).unwrap(), Bounds::of(&program, room));
            worst = worst.max((plan.uploads + plan.downloads) as f64 / lru as f64);
        }
    }
    assert!(worst <= 1.0, "a plan moves {worst} times as much");
}
