//! Plans of random programs, checked by simulation.

use super::{Needs, Place, Plan, Step, plan};
use crate::{
    DType,
    program::{Access, Buffer, Dispatch, Epilogue, Kernel, Program, Role, Source, Store, View},
};

fn access(buffer: usize) -> Access {
    Access { buffer, dtype: DType::F32, view: View::dense(1) }
}

fn add_buffer(program: &mut Program, bytes: u64, role: Role) -> usize {
    program.buffers.push(Buffer { bytes, role });
    program.buffers.len() - 1
}

fn add_dispatch(program: &mut Program, reads: &[usize], write: usize) {
    let mut epilogue = Epilogue::default();
    for &buffer in reads {
        epilogue.expr.push(DType::F32, Source::Load(access(buffer)));
    }
    epilogue.stores.push(Store { value: 0, to: access(write) });
    program.dispatches.push(Dispatch { kernel: Kernel::Elementwise { count: 1 }, epilogue });
}

fn random_program(mut seed: u64) -> Program {
    let mut below = |bound: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 33) as usize % bound
    };
    let mut program = Program::default();
    for input in 0..40 {
        let mut reads: Vec<_> =
            (0..below(4).min(input)).map(|_| below(program.buffers.len())).collect();
        let role = Role::Clean { input, shard: 0 };
        reads.push(add_buffer(&mut program, 256 * (1 + below(50) as u64), role));
        let role = if below(10) == 0 { Role::Output } else { Role::Temporary };
        let write = add_buffer(&mut program, 256 * (1 + below(8) as u64), role);
        add_dispatch(&mut program, &reads, write);
    }
    program
}

/// Every dispatch must find its operands where the plan put them, in slots that are large enough.
fn simulate(program: &Program, plan: &Plan) {
    let mut contents = vec![None; plan.slots.len()];
    let mut places = plan.places.clone();
    for &step in &plan.steps {
        match step {
            Step::Upload { buffer, slot } => {
                assert!(program.buffers[buffer].bytes <= plan.slots[slot]);
                (contents[slot], places[buffer]) = (Some(buffer), Place::Slot(slot));
            }
            Step::UploadRows { .. } => panic!("these programs have no gather"),
            Step::Dispatch(index) => {
                let dispatch = &program.dispatches[index];
                for buffer in dispatch.writes() {
                    if let Place::Slot(slot) = places[buffer] {
                        assert!(program.buffers[buffer].bytes <= plan.slots[slot]);
                        contents[slot] = Some(buffer);
                    }
                }
                for buffer in dispatch.reads() {
                    match places[buffer] {
                        Place::Resident => {}
                        Place::Slot(slot) => assert_eq!(contents[slot], Some(buffer)),
                        Place::Streamed => panic!("b{buffer} is read before its upload"),
                    }
                }
            }
        }
    }
}

#[test]
fn plans_fit_their_room_and_lose_no_data() {
    for seed in 0..200 {
        let program = random_program(seed);
        let Needs(least) = plan(&program, 0).unwrap_err();
        assert_eq!(plan(&program, least - 1).unwrap_err(), Needs(least));
        let unpaged = plan(&program, u64::MAX).unwrap();
        assert_eq!(unpaged.streamed_bytes, 0);
        for room in [least, (least + unpaged.bytes) / 2, unpaged.bytes - 1, unpaged.bytes] {
            let plan = plan(&program, room).unwrap();
            assert!(plan.bytes <= room);
            simulate(&program, &plan);
        }
    }
}

#[test]
fn a_chain_of_layers_moves_only_what_does_not_fit() {
    const WEIGHT: u64 = 1 << 20;
    let mut program = Program::default();
    let mut activation = add_buffer(&mut program, 256, Role::Dirty { input: 0 });
    for input in 1..=100 {
        let weight = add_buffer(&mut program, WEIGHT, Role::Clean { input, shard: 0 });
        let next = add_buffer(&mut program, 256, Role::Temporary);
        add_dispatch(&mut program, &[activation, weight], next);
        activation = next;
    }
    let plan = plan(&program, 31 * WEIGHT + 3 * 256).unwrap();
    assert_eq!(plan.slots, [256, 256, WEIGHT]);
    assert_eq!(plan.streamed_bytes, 70 * WEIGHT);
}
