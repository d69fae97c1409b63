//! Many tensors travel as a few messages, since each costs a wait for the device and for the network.

use std::thread;

use coracle::{ByteSize, DType, Device, Result, Tensor, bf16, f16};

use super::{ReduceOp, World, collectives::MAX_MESSAGE_BYTES, link::Link};
use crate::Wait;

pub(super) const USUAL_SIZE: ByteSize = ByteSize(16 << 20);

/// Tensors of one dtype. All ranks make the same buckets, wherever their tensors are.
struct Bucket {
    dtype: DType,
    bytes: u64,
    /// Each with its place in the whole list. It has the shape and the device, and holds no data.
    members: Vec<(usize, Tensor)>,
    data: Vec<Tensor>,
}

fn cut(tensors: Vec<Tensor>, most: ByteSize) -> Vec<Bucket> {
    let mut buckets: Vec<Bucket> = Vec::new();
    for (place, tensor) in tensors.into_iter().enumerate() {
        let (dtype, bytes) = (tensor.dtype(), tensor.dtype().bytes(tensor.numel()));
        // Joining quantised tensors would decode them.
        let has_room = |&at: &usize| {
            buckets[at].bytes + bytes <= most.0 && !matches!(dtype, DType::Quantised(_))
        };
        let at = buckets
            .iter()
            .rposition(|it| it.dtype == dtype)
            .filter(has_room)
            .unwrap_or(buckets.len());
        if at == buckets.len() {
            buckets.push(Bucket { dtype, bytes: 0, members: Vec::new(), data: Vec::new() });
        }
        buckets[at].bytes += bytes;
        buckets[at].members.push((place, tensor.zeros_like()));
        buckets[at].data.push(tensor);
    }
    buckets
}

impl Bucket {
    /// Runs the work behind its tensors, which then write straight into one buffer.
    fn read(&mut self) -> Result<Vec<u8>> {
        let (data, device) = (std::mem::take(&mut self.data), self.members[0].1.device());
        if let [only] = &data[..] {
            return only.to_bytes().wait();
        }
        let flat = data.into_iter().map(|it| it.reshape(it.numel())?.to(device));
        let joined = Tensor::cat(&flat.collect::<Result<Vec<_>>>()?, 0)?;
        joined.to_bytes().wait()
    }

    /// Puts the tensors that these bytes hold at their places.
    fn deliver(&self, bytes: Vec<u8>, tensors: &mut [Option<Tensor>]) -> Result<()> {
        let (source, mut offset) = (self.members[0].1.device().store(bytes).wait()?, 0);
        for (place, like) in &self.members {
            let tensor = Tensor::from_source(
                source.clone(),
                offset,
                like.shape(),
                self.dtype,
                like.device(),
            );
            tensors[*place] = Some(tensor?);
            offset += self.dtype.bytes(like.numel());
        }
        Ok(())
    }
}

pub(super) fn received(
    bytes: Vec<u8>,
    shape: &[usize],
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    Tensor::from_source(device.store(bytes).wait()?, 0, shape, dtype, device)
}

/// The tensors of rank `root`, on the devices of this rank's.
pub(super) fn broadcast(world: &World, tensors: Vec<Tensor>, root: usize) -> Result<Vec<Tensor>> {
    let Some(link) = &world.link else { return Ok(tensors) };
    let mut results: Vec<_> = tensors.iter().cloned().map(Some).collect();
    for mut bucket in cut(tensors, USUAL_SIZE) {
        if world.rank() == root {
            link.broadcast(&mut bucket.read()?, root);
        } else {
            let mut bytes = vec![0; bucket.bytes as usize];
            link.broadcast(&mut bytes, root);
            bucket.deliver(bytes, &mut results)?;
        }
    }
    Ok(results.into_iter().flatten().collect())
}

/// Over all ranks, the sums of f32 tensors or the means of 16-bit ones, and how many buckets those took.
///
/// Tensors are lazy, so reading a bucket runs only the work behind it. Meanwhile another thread sums
/// the bucket before.
pub(super) fn reduce(
    world: &World,
    tensors: Vec<Tensor>,
    most: ByteSize,
) -> Result<(Vec<Tensor>, usize)> {
    let Some(link) = &world.link else { return Ok((tensors, 0)) };
    let (mut results, buckets) = (vec![None; tensors.len()], cut(tensors, most));
    let (count, ranks) = (buckets.len(), world.size());
    thread::scope(|scope| {
        let mut on_its_way: Option<(Bucket, thread::ScopedJoinHandle<'_, Vec<u8>>)> = None;
        for (number, mut bucket) in (1..).zip(buckets) {
            let (bytes, dtype) = (bucket.read()?, bucket.dtype);
            let sum = move || match dtype {
                DType::F32 | DType::F64 | DType::C64 => {
                    link.reduce(&bytes, dtype, ReduceOp::Sum, false)
                }
                _ => bytes
                    .chunks(MAX_MESSAGE_BYTES)
                    .flat_map(|it| mean_of_halves(link, ranks, it, dtype))
                    .collect(),
            };
            if let Some((before, summing)) = on_its_way.take() {
                let sums = summing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                before.deliver(sums, &mut results)?;
            }
            if number == count {
                return bucket.deliver(sum(), &mut results);
            }
            on_its_way = Some((bucket, scope.spawn(sum)));
        }
        Ok(())
    })?;
    Ok((results.into_iter().flatten().collect(), count))
}

/// MPI has no 16-bit floats. So each rank sums one part in f32, which also rounds only once.
fn mean_of_halves(link: &Link, ranks: usize, bytes: &[u8], dtype: DType) -> Vec<u8> {
    let is_f16 = dtype == DType::F16;
    let decode = |it: [u8; 2]| {
        if is_f16 { f16::from_le_bytes(it).to_f32() } else { bf16::from_le_bytes(it).to_f32() }
    };
    let encode = |it: f32| {
        if is_f16 { f16::from_f32(it).to_le_bytes() } else { bf16::from_f32(it).to_le_bytes() }
    };

    let (part_len, mut padded) = (bytes.len().div_ceil(2 * ranks), bytes.to_vec());
    padded.resize(2 * ranks * part_len, 0);
    let mut sums = vec![0.0; part_len];
    for part in link.all_to_all(&padded).as_chunks::<2>().0.chunks(part_len) {
        sums.iter_mut().zip(part).for_each(|(sum, &it)| *sum += decode(it));
    }
    let mut all = link.all_gather(
        &sums.into_iter().flat_map(|sum| encode(sum / ranks as f32)).collect::<Vec<_>>(),
    );
    all.truncate(bytes.len());
    all
}
